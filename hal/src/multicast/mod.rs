//! Multicast buffers: symmetric buffers whose copies can all be reached at once.

mod buffer;
mod group;

pub use buffer::{Multicast, MulticastBuffer, MulticastMode, MulticastOptions};
