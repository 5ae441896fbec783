//! The smallest backend for symgpu. Device memory is host memory, and each stream is a thread.

mod memory;
mod streams;

use std::sync::Arc;

use symgpu_hal::raw::{self, DeviceInfo, Ordinal, Uuid};
use symgpu_hal::{Platform, Result};

/// A machine with one device.
pub fn platform() -> Platform {
    Platform::new(Arc::new(Minimal::default()))
}

#[derive(Default)]
struct Minimal {
    memory: memory::Allocations,
    streams: streams::Table<streams::Queue>,
    events: streams::Table<streams::Point>,
}

// SAFETY: `memory` and `streams` keep the contracts of the three required traits.
unsafe impl raw::Backend for Minimal {
    fn name(&self) -> &str {
        "minimal"
    }

    fn version(&self) -> String {
        "1".into()
    }

    fn device_count(&self) -> usize {
        1
    }

    fn device_info(&self, _: Ordinal) -> Result<DeviceInfo> {
        Ok(DeviceInfo::new("host threads", Uuid([1; 16]), memory::CAPACITY as u64))
    }
}

// SAFETY: every method of these keeps its default, which does nothing or rests on `Streams`.
unsafe impl raw::Modules for Minimal {}
// SAFETY: as above.
unsafe impl raw::Graphs for Minimal {}
// SAFETY: as above.
unsafe impl raw::Heaps for Minimal {}
// SAFETY: as above.
unsafe impl raw::Multicast for Minimal {}
// SAFETY: as above.
unsafe impl raw::DmaQueues for Minimal {}
impl raw::Matmul for Minimal {}
impl raw::Network for Minimal {}
