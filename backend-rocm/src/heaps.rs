//! Heap segments, as fine-grained allocations that other processes open through `hipIpc`.
//!
//! Ordinary device memory is coherent among devices only between kernels. HIP's virtual memory is no alternative:
//! some kernel drivers move it to the host when it is exported, and ROCm 7.2 ignores the request to leave it uncached.

use std::collections::HashMap;

use symgpu_driver::written;
use symgpu_hal::raw::{Address, Exported, Heaps, Ordinal, RawSegment, Sharing};
use symgpu_hal::{Error, Result};

use crate::Rocm;
use crate::api::{FINE_GRAINED, IPC_ENABLE_PEERS, IpcHandle};

/// The runtime packs smaller allocations into shared blocks, which a peer would see whole.
const GRANULARITY: usize = 2 << 20;

/// The segments of this process, by address, which is also a segment's id.
pub(crate) type Segments = HashMap<Address, Segment>;

/// A process cannot open its own handle, nor be sure of opening another twice, so imports share an entry.
pub(crate) struct Segment {
    /// The device that it was allocated or opened on.
    device: Ordinal,
    is_imported: bool,
    handle: Option<IpcHandle>,
    users: usize,
}

impl Rocm {
    fn owner_of(&self, segment: RawSegment) -> Ordinal {
        self.segments.lock().get(&segment.id).map_or(segment.device, |segment| segment.device)
    }
}

// SAFETY: a segment has one address for all devices. The kernel driver keeps memory that another process has open.
unsafe impl Heaps for Rocm {
    fn segment_granularity(&self, device: Ordinal) -> Result<usize> {
        self.handle(device).map(|_| GRANULARITY)
    }

    fn create_segment(&self, device: Ordinal, bytes: usize, _: Sharing) -> Result<RawSegment> {
        let _current = self.enter_relaxed(device)?;
        // SAFETY: the call only writes its result.
        let id = written(|address| unsafe { self.api.hipExtMallocWithFlags(address, bytes, FINE_GRAINED) })?
            as u64;
        self.segments.lock().insert(id, Segment { device, is_imported: false, handle: None, users: 1 });
        Ok(RawSegment { device, id })
    }

    unsafe fn map_segment(&self, segment: RawSegment, _: usize, device: Ordinal) -> Result<Address> {
        self.enable_peer_access(device, self.owner_of(segment)).map(|()| segment.id)
    }

    unsafe fn unmap_segment(&self, _: RawSegment, _: usize, _: Ordinal, _: Address) -> Result<()> {
        Ok(())
    }

    unsafe fn release_segment(&self, segment: RawSegment) -> Result<()> {
        let _current = self.enter_relaxed(self.owner_of(segment))?;
        let mut segments = self.segments.lock();
        if let Some(Segment { users: users @ 2.., .. }) = segments.get_mut(&segment.id) {
            *users -= 1;
            return Ok(());
        }
        let is_imported = segments.remove(&segment.id).is_some_and(|segment| segment.is_imported);
        // The calls below may wait for running kernels.
        drop(segments);
        // SAFETY: the last user gives the segment up.
        unsafe {
            if is_imported {
                self.ipc_close_delay.wait();
                self.api.hipIpcCloseMemHandle(segment.id as _)
            } else {
                self.api.hipFree(segment.id as _)
            }
        }
    }

    unsafe fn export_segment(&self, segment: RawSegment) -> Result<Exported> {
        let _current = self.enter_relaxed(segment.device)?;
        let mut segments = self.segments.lock();
        let known = segments.get_mut(&segment.id).ok_or_else(|| Error::invalid("the segment is not live"))?;
        let mut handle = known.handle.unwrap_or(IpcHandle([0; _]));
        if known.handle.is_none() {
            // SAFETY: the segment is live.
            unsafe { self.api.hipIpcGetMemHandle(&mut handle, segment.id as _)? };
            known.handle = Some(handle);
        }
        Ok(Exported { bytes: handle.0.to_vec(), descriptor: None })
    }

    unsafe fn import_segment(&self, device: Ordinal, _: usize, exported: &Exported) -> Result<RawSegment> {
        let Ok(handle) = exported.bytes[..].try_into().map(IpcHandle) else {
            return Err(Error::invalid("the peer's export is not one of HIP; are all ranks on ROCm?"));
        };
        let _current = self.enter_relaxed(device)?;
        let mut segments = self.segments.lock();
        if let Some((&id, known)) = segments.iter_mut().find(|(_, known)| known.handle == Some(handle)) {
            known.users += 1;
            return Ok(RawSegment { device, id });
        }
        // SAFETY: the export is this backend's.
        let id =
            written(|address| unsafe { self.api.hipIpcOpenMemHandle(address, handle, IPC_ENABLE_PEERS) })?
                as u64;
        segments.insert(id, Segment { device, is_imported: true, handle: Some(handle), users: 1 });
        Ok(RawSegment { device, id })
    }
}
