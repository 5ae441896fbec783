//! Heap segments.
//!
//! Ordinary device memory is coherent among devices only between kernels, so a segment is one of two kinds.
//! Between processes it is uncached virtual memory, where the runtime has that and it works. Otherwise it is a
//! fine-grained allocation, which other processes open through `hipIpc`.

use std::collections::{HashMap, HashSet};
use std::os::fd::AsFd;

use symgpu_driver::written;
use symgpu_hal::raw::{Address, Exported, Heaps, Ordinal, RawSegment, Sharing};
use symgpu_hal::{Error, Result};

use crate::Rocm;
use crate::api::{FINE_GRAINED, IPC_ENABLE_PEERS, IpcHandle};
use crate::runtime::Version;
use crate::status::PEER_ALREADY_ENABLED;

/// The runtime packs smaller allocations into shared blocks, which a peer would see whole.
pub(crate) const GRANULARITY: usize = 2 << 20;

/// What this process knows of its segments.
#[derive(Default)]
pub(crate) struct Segments {
    /// The fine-grained ones, by address. Any other segment's id is a handle of virtual memory.
    allocations: HashMap<Address, Allocation>,
    /// The pairs of device and peer with access enabled, which is never taken back.
    peers: HashSet<(Ordinal, Ordinal)>,
    virtual_memory_works: HashMap<Ordinal, bool>,
}

/// A process cannot open its own handle, nor be sure of opening another twice, so imports share an entry.
struct Allocation {
    /// The device that it was allocated or opened on.
    device: Ordinal,
    is_imported: bool,
    handle: Option<IpcHandle>,
    users: usize,
}

impl Rocm {
    fn virtual_memory_works(&self, device: Ordinal) -> bool {
        self.runtime.version >= Version::new(7, 0)
            && *self.segments.lock().virtual_memory_works.entry(device).or_insert_with(|| {
                self.try_virtual_memory(device)
                    .inspect_err(
                        |error| tracing::debug!(device, %error, "segments are shared through hipIpc"),
                    )
                    .is_ok()
            })
    }

    /// The device that holds a fine-grained segment, or `None` for virtual memory.
    fn allocation_device(&self, segment: RawSegment) -> Option<Ordinal> {
        self.segments.lock().allocations.get(&segment.id).map(|allocation| allocation.device)
    }

    /// The caller has made `device` current.
    fn enable_peer(&self, device: Ordinal, peer: Ordinal) -> Result<()> {
        let mut segments = self.segments.lock();
        if device != peer && !segments.peers.contains(&(device, peer)) {
            // SAFETY: the peer exists.
            match unsafe { self.api.hipDeviceEnablePeerAccess(self.handle(peer)?, 0) } {
                Err(error) if error.vendor_code() != Some(PEER_ALREADY_ENABLED) => return Err(error),
                _ => segments.peers.insert((device, peer)),
            };
        }
        Ok(())
    }

    /// The caller has made `device` current.
    unsafe fn open_allocation(&self, device: Ordinal, handle: IpcHandle) -> Result<Address> {
        let allocations = &mut self.segments.lock().allocations;
        if let Some((&address, known)) =
            allocations.iter_mut().find(|(_, known)| known.handle == Some(handle))
        {
            known.users += 1;
            return Ok(address);
        }
        // SAFETY: the caller vouches for the handle.
        let address =
            written(|address| unsafe { self.api.hipIpcOpenMemHandle(address, handle, IPC_ENABLE_PEERS) })?;
        allocations.insert(
            address as Address,
            Allocation { device, is_imported: true, handle: Some(handle), users: 1 },
        );
        Ok(address as Address)
    }
}

// SAFETY: a fine-grained segment has one address for all devices, and each mapping of virtual memory has a
// reservation of its own. The kernel driver keeps memory that another process has open.
unsafe impl Heaps for Rocm {
    fn segment_granularity(&self, device: Ordinal) -> Result<usize> {
        self.handle(device).map(|_| GRANULARITY)
    }

    fn create_segment(&self, device: Ordinal, bytes: usize, sharing: Sharing) -> Result<RawSegment> {
        let _current = self.enter_relaxed(device)?;
        if sharing != Sharing::Process && self.virtual_memory_works(device) {
            return Ok(RawSegment { device, id: self.create_virtual(device, bytes)? });
        }
        // SAFETY: the call only writes its result.
        let id = written(|address| unsafe { self.api.hipExtMallocWithFlags(address, bytes, FINE_GRAINED) })?
            as u64;
        self.segments
            .lock()
            .allocations
            .insert(id, Allocation { device, is_imported: false, handle: None, users: 1 });
        Ok(RawSegment { device, id })
    }

    unsafe fn map_segment(&self, segment: RawSegment, bytes: usize, device: Ordinal) -> Result<Address> {
        let _current = self.enter_relaxed(device)?;
        match self.allocation_device(segment) {
            Some(owner) => self.enable_peer(device, owner).map(|()| segment.id),
            // SAFETY: the segment is live and has this size.
            None => unsafe { self.map_virtual(segment.id, bytes, device) },
        }
    }

    unsafe fn unmap_segment(
        &self,
        segment: RawSegment,
        bytes: usize,
        device: Ordinal,
        address: Address,
    ) -> Result<()> {
        if self.allocation_device(segment).is_some() {
            return Ok(());
        }
        let _current = self.enter_relaxed(device)?;
        // SAFETY: the caller is done with the mapping.
        unsafe { self.unmap_virtual(address, bytes) }
    }

    unsafe fn release_segment(&self, segment: RawSegment) -> Result<()> {
        let _current = self.enter_relaxed(self.allocation_device(segment).unwrap_or(segment.device))?;
        let mut segments = self.segments.lock();
        if let Some(Allocation { users: users @ 2.., .. }) = segments.allocations.get_mut(&segment.id) {
            *users -= 1;
            return Ok(());
        }
        let allocation = segments.allocations.remove(&segment.id);
        // These calls may wait for running kernels.
        drop(segments);
        // SAFETY: the last user gives the segment up.
        unsafe {
            match allocation {
                Some(Allocation { is_imported: true, .. }) => {
                    self.retirement.wait();
                    self.api.hipIpcCloseMemHandle(segment.id as _)
                }
                Some(_) => self.api.hipFree(segment.id as _),
                None => self.api.hipMemRelease(segment.id as _),
            }
        }
    }

    unsafe fn export_segment(&self, segment: RawSegment) -> Result<Exported> {
        let _current = self.enter_relaxed(segment.device)?;
        let allocations = &mut self.segments.lock().allocations;
        let Some(allocation) = allocations.get_mut(&segment.id) else {
            // SAFETY: the segment is live.
            let descriptor = unsafe { self.export_virtual(segment.id)? };
            return Ok(Exported { bytes: Vec::new(), descriptor: Some(descriptor) });
        };
        let mut handle = allocation.handle.unwrap_or(IpcHandle([0; _]));
        if allocation.handle.is_none() {
            // SAFETY: the segment is live.
            unsafe { self.api.hipIpcGetMemHandle(&mut handle, segment.id as _)? };
            allocation.handle = Some(handle);
        }
        Ok(Exported { bytes: handle.0.to_vec(), descriptor: None })
    }

    unsafe fn import_segment(&self, device: Ordinal, _: usize, exported: &Exported) -> Result<RawSegment> {
        let _current = self.enter_relaxed(device)?;
        let id = match (&exported.descriptor, exported.bytes[..].try_into()) {
            (Some(descriptor), _) => self.import_virtual(descriptor.as_fd())?,
            // SAFETY: the export is this backend's.
            (None, Ok(handle)) => unsafe { self.open_allocation(device, IpcHandle(handle))? },
            (None, Err(_)) => {
                return Err(Error::invalid("the peer's export is not one of HIP; are all ranks on ROCm?"));
            }
        };
        Ok(RawSegment { device, id })
    }
}
