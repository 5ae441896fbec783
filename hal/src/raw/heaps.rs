//! The segments that symmetric heaps are made of.

use std::ops::Range;
use std::os::fd::OwnedFd;

use super::{Address, Ordinal, RawSegment, lacks};
use crate::Result;

/// Who may map a segment or a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharing {
    /// The devices of this process.
    Process,
    /// Other processes on this machine too.
    Machine,
}

/// What another process needs to import an object. The safe layer carries both parts there.
#[derive(Debug, Default)]
pub struct Exported {
    /// At most 256 bytes that only the backend reads.
    pub bytes: Vec<u8>,
    /// A descriptor, if the backend shares through one.
    pub descriptor: Option<OwnedFd>,
}

/// Physical memory that peers can map. Every method is optional, but teams need all except export and import.
///
/// **Visibility.** A segment is coherent among all devices that map it, while kernels run: system-scope
/// releases, acquires and atomics work on it. Its contents start unspecified.
///
/// **Lifetime.** The memory lives until every process has unmapped and released it. Unmapping and releasing
/// may wait as a [free](super::Memory) does.
///
/// # Safety
///
/// All mappings of a segment show the same bytes, and overlap no other live memory.
pub unsafe trait Heaps {
    /// The size that every segment is a multiple of.
    fn segment_granularity(&self, _device: Ordinal) -> Result<usize> {
        lacks("symmetric heaps")
    }

    /// Allocates a segment on `device`.
    fn create_segment(&self, _device: Ordinal, _bytes: usize, _sharing: Sharing) -> Result<RawSegment> {
        lacks("symmetric heaps")
    }

    /// A new handle of the physical allocation that holds existing device memory, with the addresses at which all of
    /// that allocation is mapped. The handle is mapped, exported and released as one from
    /// [`create_segment`](Self::create_segment) with this `sharing` is. The error for memory that cannot be shared says
    /// which kinds can.
    ///
    /// # Safety
    ///
    /// The range is live memory of `device`.
    unsafe fn retain_segment(
        &self,
        _device: Ordinal,
        _address: Address,
        _bytes: usize,
        _sharing: Sharing,
    ) -> Result<(RawSegment, Range<Address>)> {
        lacks("way to share existing memory with other devices or processes")
    }

    /// Makes a segment reachable from `device`, which is its own or a peer. The address is a multiple of 4096.
    /// A segment may be mapped many times, and two mappings may share an address.
    ///
    /// # Safety
    ///
    /// The segment is live and `bytes` is its size.
    unsafe fn map_segment(&self, _segment: RawSegment, _bytes: usize, _device: Ordinal) -> Result<Address> {
        lacks("symmetric heaps")
    }

    /// Undoes one [`map_segment`](Self::map_segment).
    ///
    /// # Safety
    ///
    /// The arguments repeat that call and its result, and no queued work or graph uses the mapping.
    unsafe fn unmap_segment(
        &self,
        _segment: RawSegment,
        _bytes: usize,
        _device: Ordinal,
        _address: Address,
    ) -> Result<()> {
        lacks("symmetric heaps")
    }

    /// Refuses a device whose mappings cannot be [detached](Self::detach_segment).
    fn check_detach(&self, _device: Ordinal) -> Result<()> {
        lacks("way to free memory and keep its addresses")
    }

    /// As [`unmap_segment`](Self::unmap_segment), but the addresses stay reserved.
    ///
    /// # Safety
    ///
    /// As for that call. No work uses the addresses until a segment is attached there.
    unsafe fn detach_segment(
        &self,
        _segment: RawSegment,
        _bytes: usize,
        _device: Ordinal,
        _address: Address,
    ) -> Result<()> {
        lacks("way to free memory and keep its addresses")
    }

    /// As [`map_segment`](Self::map_segment), at addresses that were detached.
    ///
    /// # Safety
    ///
    /// The segment is live, and the other arguments repeat those of the detaching call.
    unsafe fn attach_segment(
        &self,
        _segment: RawSegment,
        _bytes: usize,
        _device: Ordinal,
        _address: Address,
    ) -> Result<()> {
        lacks("way to free memory and keep its addresses")
    }

    /// Gives up addresses that were detached.
    ///
    /// # Safety
    ///
    /// The arguments repeat those of the detaching call, and nothing has been attached since.
    unsafe fn free_addresses(&self, _bytes: usize, _device: Ordinal, _address: Address) -> Result<()> {
        lacks("way to free memory and keep its addresses")
    }

    /// Gives up a segment that was created or imported.
    ///
    /// # Safety
    ///
    /// Its mappings are gone, and the handle is not used again.
    unsafe fn release_segment(&self, _segment: RawSegment) -> Result<()> {
        lacks("symmetric heaps")
    }

    /// Exports a segment that was created with [`Sharing::Machine`].
    ///
    /// # Safety
    ///
    /// The segment is live.
    unsafe fn export_segment(&self, _segment: RawSegment) -> Result<Exported> {
        lacks("heaps across processes")
    }

    /// Imports another process's segment, for mapping on `device`.
    ///
    /// # Safety
    ///
    /// `exported` came from this backend's export of a segment of `bytes` bytes.
    unsafe fn import_segment(
        &self,
        _device: Ordinal,
        _bytes: usize,
        _exported: &Exported,
    ) -> Result<RawSegment> {
        lacks("heaps across processes")
    }
}
