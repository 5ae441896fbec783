//! The device header and the collectives of symgpu.

mod collective;
mod copies;
mod embedded;
mod library;
mod multicast;
mod one_sided;

pub use collective::*;
pub use copies::*;
pub use embedded::*;
pub use multicast::*;
pub use one_sided::*;
