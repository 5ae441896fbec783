//! The device header and the collectives of symgpu.

mod collective;
mod copies;
mod dma;
mod embedded;
#[allow(dead_code)]
mod library;
mod multicast;
mod one_sided;

pub use collective::*;
#[allow(unused_imports)]
pub use copies::*;
#[allow(unused_imports)]
pub use dma::*;
pub use embedded::*;
#[allow(unused_imports)]
pub use multicast::*;
#[allow(unused_imports)]
pub use one_sided::*;
