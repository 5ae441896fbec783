//! What the stand-in driver needs beyond the raw traits. It may change in any release.

use symgpu_hal::raw::{Address, Ordinal, RawMulticast, RawSegment, RawStream};
use symgpu_hal::{Error, Result};

use crate::MockBackend;

/// Mappings as a vendor's driver makes them: it hands out addresses first, and grants access to them later.
pub trait VirtualAddresses {
    /// Takes a range of addresses with nothing mapped in it.
    fn reserve_addresses(&self, bytes: usize) -> Result<Address>;

    /// As `Heaps::map_segment`, at a reserved address.
    fn map_segment_at(&self, segment: RawSegment, bytes: usize, device: Ordinal, at: Address) -> Result<()>;

    /// As `Multicast::map_multicast`, at a reserved address.
    fn map_multicast_at(&self, group: RawMulticast, bytes: usize, device: Ordinal, at: Address)
    -> Result<()>;

    /// Lets the kernels of `device` use another device's ordinary allocation.
    fn grant_allocation(&self, allocation: Address, device: Ordinal) -> Result<()>;
}

impl VirtualAddresses for MockBackend {
    fn reserve_addresses(&self, bytes: usize) -> Result<Address> {
        self.machine.observe().world.reserve(bytes)
    }

    fn map_segment_at(&self, segment: RawSegment, bytes: usize, device: Ordinal, at: Address) -> Result<()> {
        self.place_segment(segment, bytes, device, Some(at)).map(drop)
    }

    fn map_multicast_at(
        &self,
        group: RawMulticast,
        bytes: usize,
        device: Ordinal,
        at: Address,
    ) -> Result<()> {
        self.place_group(group, bytes, device, Some(at)).map(drop)
    }

    fn grant_allocation(&self, allocation: Address, device: Ordinal) -> Result<()> {
        let mut state = self.machine.observe();
        let mapping = state.world.memory.mappings.get_mut(&allocation);
        mapping.ok_or_else(|| Error::invalid("the allocation is not live"))?.devices.push(device);
        Ok(())
    }
}

/// Whether all of the stream's work is done. Unlike an event, asking adds none.
pub fn is_idle(mock: &MockBackend, stream: RawStream) -> bool {
    mock.machine.observe().streams.get(stream.id).is_none_or(|stream| stream.backlog() == 0)
}
