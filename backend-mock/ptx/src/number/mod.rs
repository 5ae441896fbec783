//! Arithmetic on one lane's values.

pub mod exact;
pub mod float;
mod format;
pub mod integer;

pub use format::{Format, Round};
