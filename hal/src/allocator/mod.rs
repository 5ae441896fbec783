//! The caching allocator of device and pinned memory.

pub(crate) mod allocation;
pub(crate) mod policy;
pub(crate) mod pool;
pub(crate) mod reclaim;
pub(crate) mod unfreed;
