//! The caching allocator of device and pinned memory.

pub(crate) mod allocation;
pub(crate) mod policy;
pub(crate) mod pool;
pub(crate) mod reclaim;

pub(crate) use allocation::{Allocation, size_in_bytes};
pub(crate) use policy::{NoGrowth, Uncached};
pub(crate) use pool::{Block, MemoryUsage, Pool, Space};
