//! How much memory a device holds, and giving it back.

use std::time::Duration;

use symgpu_base::error::Result;

use crate::allocator::{MemoryUsage, Space};
use crate::device::Device;

impl Device {
    /// What the allocator holds of this device's memory. Symmetric heaps have figures of their own.
    pub fn memory_usage(&self) -> MemoryUsage {
        self.pool(Space::Device).usage()
    }

    /// What the allocator holds of pinned memory for this device.
    pub fn pinned_usage(&self) -> MemoryUsage {
        self.pool(Space::Pinned).usage()
    }

    /// The bytes of this device's memory that the driver reports as free.
    #[track_caller]
    pub fn free_memory(&self) -> Result<u64> {
        let platform = self.platform();
        platform.call("Device::free_memory", || platform.backend().free_memory(self.ordinal()))
    }

    /// Gives cached device and pinned memory back to the driver.
    ///
    /// It waits up to two seconds. What queued work still uses then goes back later. So does memory that the driver
    /// cannot free beside a kernel that waits for a peer, which allocations can reuse meanwhile.
    pub fn trim(&self) {
        let _span = tracing::debug_span!("trim", device = self.ordinal()).entered();
        self.platform().collect();
        self.pool(Space::Device).release_cached();
        self.pool(Space::Pinned).release_cached();
        self.platform().await_frees(Duration::from_secs(2));
    }
}
