//! Multicast buffers: symmetric buffers whose copies can all be reached at once.

pub(crate) mod buffer;
pub(crate) mod group;
mod keep_alive;
