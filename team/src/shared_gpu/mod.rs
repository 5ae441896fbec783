//! What exists only for ranks that share a GPU.
//!
//! They compete for its hardware queues. If they are processes that the GPU runs in time slices, a kernel that spins
//! holds up the peer that it waits for, so they wait through stream operations instead.

pub(crate) mod reservation;
pub(crate) mod stream_waits;
pub(crate) mod wait_records;
