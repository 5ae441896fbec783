//! The backend traits of symgpu, and the safe API above them.

pub mod driver;
mod error;
pub mod raw;

pub use error::{Error, ErrorKind, Result};
