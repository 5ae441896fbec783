//! Device memory and pinned memory.

use std::ptr::NonNull;

use symgpu_driver::{ScopeGuard, undo, written};
use symgpu_hal::raw::{Address, Memory, Ordinal, RawPinned};
use symgpu_hal::{Error, ErrorKind, Result};

use crate::Rocm;
use crate::api::{HOST_COHERENT, HOST_MAPPED, HOST_PORTABLE, REGISTER_MAPPED, REGISTER_PORTABLE};

// SAFETY: the runtime's allocations are disjoint and aligned to 256 bytes, and no device is ever reset.
unsafe impl Memory for Rocm {
    fn allocate(&self, device: Ordinal, bytes: usize) -> Result<Address> {
        let _current = self.enter_relaxed(device)?;
        // SAFETY: the call only writes its result.
        written(|address| unsafe { self.api.hipMalloc(address, bytes) }).map(|address| address as Address)
    }

    unsafe fn free(&self, device: Ordinal, address: Address) -> Result<()> {
        let _current = self.enter_relaxed(device)?;
        // SAFETY: the caller is done with the memory.
        unsafe { self.api.hipFree(address as _) }
    }

    fn allocate_pinned(&self, device: Ordinal, bytes: usize) -> Result<RawPinned> {
        let _current = self.enter_relaxed(device)?;
        let flags = HOST_PORTABLE | HOST_MAPPED | HOST_COHERENT;
        // SAFETY: the call only writes its result.
        let host = written(|host| unsafe { self.api.hipHostMalloc(host, bytes, flags) })?;
        let host = NonNull::new(host)
            .ok_or_else(|| Error::new(ErrorKind::Driver, "hipHostMalloc returned a null pointer"))?;
        // Devices use the host's address for memory that the runtime allocated.
        Ok(RawPinned { host, address: host.as_ptr() as Address })
    }

    unsafe fn free_pinned(&self, device: Ordinal, pinned: RawPinned) -> Result<()> {
        let _current = self.enter_relaxed(device)?;
        // SAFETY: the caller is done with the memory.
        unsafe { self.api.hipHostFree(pinned.host.as_ptr()) }
    }

    fn free_memory(&self, device: Ordinal) -> Result<u64> {
        let _current = self.enter_relaxed(device)?;
        // SAFETY: the call only writes its results.
        written(|free| unsafe { self.api.hipMemGetInfo(free, &mut 0) }).map(|free| free as u64)
    }

    unsafe fn pin(&self, device: Ordinal, host: NonNull<u8>, bytes: usize) -> Result<RawPinned> {
        let _current = self.enter_relaxed(device)?;
        // SAFETY: the caller keeps the pages mapped.
        unsafe {
            self.api.hipHostRegister(host.as_ptr(), bytes, REGISTER_PORTABLE | REGISTER_MAPPED)?;
            let registered = undo(|| self.api.hipHostUnregister(host.as_ptr()));
            let address = written(|address| self.api.hipHostGetDevicePointer(address, host.as_ptr(), 0))?;
            ScopeGuard::into_inner(registered);
            Ok(RawPinned { host, address: address as Address })
        }
    }

    unsafe fn unpin(&self, device: Ordinal, pinned: RawPinned) -> Result<()> {
        let _current = self.enter_relaxed(device)?;
        // SAFETY: the caller is done with the memory.
        unsafe { self.api.hipHostUnregister(pinned.host.as_ptr()) }
    }
}
