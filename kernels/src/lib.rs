//! The device header and the collectives of symgpu.

mod collective;
mod copies;
mod embedded;
mod library;
mod multicast;
mod one_sided;

pub use collective::*;
pub use copies::*;
#[doc(hidden)]
pub use embedded::DeviceCode;
pub use embedded::{headers, source_with_header};
pub use multicast::*;
pub use one_sided::*;
