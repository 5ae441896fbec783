//! Heap segments, as virtual memory that is shared through descriptors.

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;

use cudarc::driver::sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
use symgpu_driver::{ScopeGuard, undo, written};
use symgpu_hal::raw::{Address, Exported, Heaps, Ordinal, RawSegment, Sharing};
use symgpu_hal::{Error, Result};

use crate::Cuda;
use crate::api::{Access, AllocationProperties, POSIX_DESCRIPTOR};
use crate::status::{INVALID_DEVICE, INVALID_VALUE};

/// Segments and multicast groups are both allocation handles, which these calls take alike.
impl Cuda {
    pub(crate) unsafe fn map_handle(
        &self,
        handle: u64,
        bytes: usize,
        alignment: usize,
        device: Ordinal,
    ) -> Result<Address> {
        let _current = self.enter_relaxed(device)?;
        // SAFETY: the handle is live, and the range is fresh.
        unsafe {
            let address = written(|address| self.api.cuMemAddressReserve(address, bytes, alignment, 0, 0))?;
            let reserved = undo(|| self.api.cuMemAddressFree(address, bytes));
            self.attach_segment(RawSegment { device, id: handle }, bytes, device, address)?;
            ScopeGuard::into_inner(reserved);
            Ok(address)
        }
    }

    pub(crate) unsafe fn unmap_handle(&self, address: Address, bytes: usize, device: Ordinal) -> Result<()> {
        // SAFETY: the caller is done with the mapping.
        unsafe {
            self.detach(address, bytes, device).and_then(|()| self.free_addresses(bytes, device, address))
        }
    }

    unsafe fn detach(&self, address: Address, bytes: usize, device: Ordinal) -> Result<()> {
        let _current = self.enter_relaxed(device)?;
        self.peer_access.lock().note_unmapped(address);
        // SAFETY: the caller is done with the mapping.
        unsafe { self.api.cuMemUnmap(address, bytes) }
    }

    pub(crate) unsafe fn release_handle(&self, handle: u64, device: Ordinal) -> Result<()> {
        let _current = self.enter_relaxed(device)?;
        // SAFETY: the caller gives the handle up.
        unsafe { self.api.cuMemRelease(handle) }
    }

    pub(crate) unsafe fn export_handle(&self, handle: u64, device: Ordinal) -> Result<Exported> {
        let _current = self.enter_relaxed(device)?;
        // SAFETY: the handle is live, and the driver hands over a new descriptor.
        let descriptor = unsafe {
            let raw = written(|raw| self.api.cuMemExportToShareableHandle(raw, handle, POSIX_DESCRIPTOR, 0))?;
            OwnedFd::from_raw_fd(raw)
        };
        Ok(Exported { bytes: Vec::new(), descriptor: Some(descriptor) })
    }

    pub(crate) unsafe fn import_handle(&self, exported: &Exported, device: Ordinal) -> Result<u64> {
        let _current = self.enter_relaxed(device)?;
        let Some(descriptor) = &exported.descriptor else {
            return Err(Error::invalid("the peer's export carries no descriptor; are all ranks on CUDA?"));
        };
        let by_value = ptr::without_provenance_mut(descriptor.as_raw_fd() as usize);
        // SAFETY: the descriptor is open, and stays the caller's.
        written(|handle| unsafe {
            self.api.cuMemImportFromShareableHandle(handle, by_value, POSIX_DESCRIPTOR)
        })
        .map_err(|error| match error.vendor_code() {
            // The driver's own words, "invalid device ordinal", would blame the caller.
            Some(INVALID_DEVICE) => Error::unsupported(
                "the memory is on a GPU that this process may not use, as under a cgroup or `srun --gpus-per-task`; \
                 peer access needs every rank to be allowed all of the job's GPUs",
            )
            .with_vendor_code(INVALID_DEVICE),
            _ => error,
        })
    }
}

// SAFETY: each mapping has a reservation of its own, and shows the one physical allocation.
unsafe impl Heaps for Cuda {
    fn segment_granularity(&self, device: Ordinal) -> Result<usize> {
        let properties = AllocationProperties::new(self.handle(device)?, Sharing::Process);
        let minimum = CU_MEM_ALLOC_GRANULARITY_MINIMUM as u32;
        // SAFETY: the call only writes its result.
        written(|bytes| unsafe { self.api.cuMemGetAllocationGranularity(bytes, &properties, minimum) })
    }

    fn create_segment(&self, device: Ordinal, bytes: usize, sharing: Sharing) -> Result<RawSegment> {
        let _current = self.enter_relaxed(device)?;
        let properties = AllocationProperties::new(self.handle(device)?, sharing);
        // SAFETY: the call only writes its result.
        let id = written(|handle| unsafe { self.api.cuMemCreate(handle, bytes, &properties, 0) })?;
        Ok(RawSegment { device, id })
    }

    unsafe fn retain_segment(
        &self,
        device: Ordinal,
        address: Address,
        bytes: usize,
        sharing: Sharing,
    ) -> Result<(RawSegment, Range<Address>)> {
        let _current = self.enter_relaxed(device)?;
        let unshareable = |what: &str| {
            Error::unsupported(format!(
                "the memory {what}; register a buffer from symgpu's allocator, or one mapping of cuMemCreate with a \
                 POSIX file descriptor as its handle type, as ncclMemAlloc makes"
            ))
        };
        let explain = |what| {
            move |error: Error| {
                if error.vendor_code() == Some(INVALID_VALUE) { unshareable(what) } else { error }
            }
        };
        // SAFETY: the calls write only their results, and the handle is released unless it is returned.
        unsafe {
            let id = written(|handle| {
                self.api.cuMemRetainAllocationHandle(handle, ptr::without_provenance_mut(address as usize))
            })
            .map_err(explain("is not virtual memory, as that of cudaMalloc and cudaMallocAsync is not"))?;
            let retained = undo(|| self.api.cuMemRelease(id));
            let mut size = 0;
            let start = written(|start| self.api.cuMemGetAddressRange_v2(start, &mut size, address))?;
            if address + bytes as u64 > start + size as u64 {
                return Err(unshareable("lies in several mappings"));
            }
            if sharing != Sharing::Process {
                self.export_handle(id, device).map_err(explain("was not created for export"))?;
            }
            ScopeGuard::into_inner(retained);
            Ok((RawSegment { device, id }, start..start + size as u64))
        }
    }

    unsafe fn map_segment(&self, segment: RawSegment, bytes: usize, device: Ordinal) -> Result<Address> {
        // SAFETY: the segment is live and has this size.
        unsafe { self.map_handle(segment.id, bytes, self.segment_granularity(device)?, device) }
    }

    unsafe fn unmap_segment(
        &self,
        _: RawSegment,
        bytes: usize,
        device: Ordinal,
        address: Address,
    ) -> Result<()> {
        // SAFETY: the caller is done with the mapping.
        unsafe { self.unmap_handle(address, bytes, device) }
    }

    fn check_detach(&self, _: Ordinal) -> Result<()> {
        Ok(())
    }

    unsafe fn detach_segment(
        &self,
        _: RawSegment,
        bytes: usize,
        device: Ordinal,
        address: Address,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.detach(address, bytes, device) }
    }

    unsafe fn attach_segment(
        &self,
        segment: RawSegment,
        bytes: usize,
        device: Ordinal,
        address: Address,
    ) -> Result<()> {
        let _current = self.enter_relaxed(device)?;
        let access = Access::read_write(self.handle(device)?);
        // SAFETY: the handle is live, and the range is reserved and empty.
        unsafe {
            self.api.cuMemMap(address, bytes, 0, segment.id, 0)?;
            let mapped = undo(|| self.api.cuMemUnmap(address, bytes));
            self.api.cuMemSetAccess(address, bytes, &access, 1)?;
            ScopeGuard::into_inner(mapped);
        }
        self.peer_access.lock().note_mapped(address, bytes);
        Ok(())
    }

    unsafe fn free_addresses(&self, bytes: usize, device: Ordinal, address: Address) -> Result<()> {
        let _current = self.enter_relaxed(device)?;
        // SAFETY: the range is reserved and empty.
        unsafe { self.api.cuMemAddressFree(address, bytes) }
    }

    unsafe fn release_segment(&self, segment: RawSegment) -> Result<()> {
        // SAFETY: the caller gives the segment up.
        unsafe { self.release_handle(segment.id, segment.device) }
    }

    unsafe fn export_segment(&self, segment: RawSegment) -> Result<Exported> {
        // SAFETY: the segment is live.
        unsafe { self.export_handle(segment.id, segment.device) }
    }

    unsafe fn import_segment(&self, device: Ordinal, _: usize, exported: &Exported) -> Result<RawSegment> {
        // SAFETY: the export is this backend's.
        Ok(RawSegment { device, id: unsafe { self.import_handle(exported, device)? } })
    }
}
