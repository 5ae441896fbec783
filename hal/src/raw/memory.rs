//! Device memory and pinned host memory.

use std::ptr::NonNull;

use super::{Address, Ordinal, lacks};
use crate::Result;

/// The alignment of every allocation, in bytes.
pub const ALIGNMENT: usize = 256;

/// Host memory that every device can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawPinned {
    /// Where the host sees it.
    pub host: NonNull<u8>,
    /// Where copies and kernels see it.
    pub address: Address,
}

// SAFETY: this is a pair of addresses; whoever follows them answers for the access.
unsafe impl Send for RawPinned {}
// SAFETY: as for `Send`.
unsafe impl Sync for RawPinned {}

/// What the safe layer gives back to a driver. See [`Memory::release_waits`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Release {
    /// [`Memory::free`].
    DeviceMemory,
    /// Another library's free of its device memory at this address.
    BorrowedMemory(Address),
    /// [`Memory::free_pinned`] and [`Memory::unpin`].
    PinnedMemory,
    /// Unmapping and releasing a [segment](super::Heaps).
    Segment,
    /// Undoing the steps of a [multicast group](super::Multicast).
    Multicast,
    /// Destroying a [graph](super::Graphs).
    Graph,
    /// Unloading a [module](super::Modules).
    Module,
    /// Closing a [network](super::Network).
    Network,
}

/// Allocation. The safe layer caches what it gets, so these calls may be slow.
///
/// New memory is aligned to [`ALIGNMENT`] and has unspecified contents. Running out gives
/// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) and leaves the device usable.
///
/// **The calls that free may wait for every running kernel**, unless [`release_waits`](Self::release_waits) says
/// otherwise. The safe layer makes such calls only while no work that waits for a peer is queued.
///
/// # Safety
///
/// Live allocations never overlap, and pinned memory stays valid for the host until it is freed, also after
/// the device is lost.
pub unsafe trait Memory {
    /// Allocates device memory.
    fn allocate(&self, device: Ordinal, bytes: usize) -> Result<Address>;

    /// Frees what [`allocate`](Self::allocate) returned.
    ///
    /// # Safety
    ///
    /// No queued work or graph uses the memory.
    unsafe fn free(&self, device: Ordinal, address: Address) -> Result<()>;

    /// Whether giving this back may wait for running kernels, as `cuMemFree` does. The answer never changes.
    ///
    /// What may wait is held back while any work on the device waits for a peer, which in a server is always. So a
    /// backend should allocate device memory and segments in a way that does not.
    fn release_waits(&self, _device: Ordinal, _what: Release) -> bool {
        true
    }

    /// Allocates pinned memory, which is coherent with the host while kernels run.
    fn allocate_pinned(&self, device: Ordinal, bytes: usize) -> Result<RawPinned>;

    /// Frees what [`allocate_pinned`](Self::allocate_pinned) returned.
    ///
    /// # Safety
    ///
    /// Neither the host nor queued work nor a graph uses the memory.
    unsafe fn free_pinned(&self, device: Ordinal, pinned: RawPinned) -> Result<()>;

    /// The bytes of device memory that are free.
    fn free_memory(&self, device: Ordinal) -> Result<u64>;

    /// Pins whole pages that the caller has mapped, such as memory shared between processes.
    ///
    /// The first call on a device may load a module, and so wait for running kernels.
    ///
    /// # Safety
    ///
    /// The pages stay mapped and writable until [`unpin`](Self::unpin).
    unsafe fn pin(&self, _device: Ordinal, _host: NonNull<u8>, _bytes: usize) -> Result<RawPinned> {
        lacks("way to pin existing host memory")
    }

    /// Undoes [`pin`](Self::pin). It may wait as a free does.
    ///
    /// # Safety
    ///
    /// No queued work or graph uses the memory.
    unsafe fn unpin(&self, _device: Ordinal, _pinned: RawPinned) -> Result<()> {
        lacks("way to pin existing host memory")
    }
}
