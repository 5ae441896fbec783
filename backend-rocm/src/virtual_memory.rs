//! Segments as virtual memory that is shared through descriptors.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;

use symgpu_driver::{ScopeGuard, undo, written};
use symgpu_hal::Result;
use symgpu_hal::raw::{Address, Ordinal};

use crate::Rocm;
use crate::api::{
    Access, AllocationProperties, LOCATION_DEVICE, Location, POSIX_DESCRIPTOR, READ_WRITE, UNCACHED,
};
use crate::heaps::GRANULARITY;
use crate::runtime::Version;

/// The caller has made the device current.
impl Rocm {
    fn location(&self, device: Ordinal) -> Result<Location> {
        Ok(Location { kind: LOCATION_DEVICE, device: self.handle(device)? })
    }

    /// Only the uncached kind is coherent among devices while kernels run.
    pub(crate) fn create_virtual(&self, device: Ordinal, bytes: usize) -> Result<u64> {
        let location = self.location(device)?;
        let properties =
            AllocationProperties { kind: UNCACHED, handle_type: POSIX_DESCRIPTOR, location, unused: [0; 2] };
        // SAFETY: the call only writes its result.
        written(|handle| unsafe { self.api.hipMemCreate(handle, bytes, &properties, 0) })
            .map(|handle| handle as u64)
    }

    pub(crate) unsafe fn map_virtual(&self, handle: u64, bytes: usize, device: Ordinal) -> Result<Address> {
        let access = Access { location: self.location(device)?, flags: READ_WRITE };
        // SAFETY: the handle is live, and the range is fresh.
        unsafe {
            let address = written(|address| {
                self.api.hipMemAddressReserve(address, bytes, GRANULARITY, ptr::null_mut(), 0)
            })?;
            let reserved = undo(|| self.api.hipMemAddressFree(address, bytes));
            self.api.hipMemMap(address, bytes, 0, handle as _, 0)?;
            let mapped = undo(|| self.api.hipMemUnmap(address, bytes));
            self.api.hipMemSetAccess(address, bytes, &access, 1)?;
            ScopeGuard::into_inner(mapped);
            ScopeGuard::into_inner(reserved);
            Ok(address as Address)
        }
    }

    pub(crate) unsafe fn unmap_virtual(&self, address: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller is done with the mapping.
        unsafe {
            self.api.hipMemUnmap(address as _, bytes)?;
            self.api.hipMemAddressFree(address as _, bytes)
        }
    }

    pub(crate) unsafe fn export_virtual(&self, handle: u64) -> Result<OwnedFd> {
        // SAFETY: the handle is live, and the runtime hands over a new descriptor.
        unsafe {
            written(|raw: *mut i32| {
                self.api.hipMemExportToShareableHandle(raw.cast(), handle as _, POSIX_DESCRIPTOR, 0)
            })
            .map(|raw| OwnedFd::from_raw_fd(raw))
        }
    }

    pub(crate) fn import_virtual(&self, descriptor: BorrowedFd<'_>) -> Result<u64> {
        let mut raw = descriptor.as_raw_fd();
        // The argument changed its meaning, and the wrong form crashes.
        let argument = if self.runtime.version < Version::new(7, 1) {
            (&raw mut raw).cast()
        } else {
            ptr::without_provenance_mut(raw as usize)
        };
        // SAFETY: the descriptor is open, and stays the caller's.
        written(|handle| unsafe {
            self.api.hipMemImportFromShareableHandle(handle, argument, POSIX_DESCRIPTOR)
        })
        .map(|handle| handle as u64)
    }

    /// Goes through all that a peer would do. A runtime can accept every step but the last.
    pub(crate) fn try_virtual_memory(&self, device: Ordinal) -> Result<()> {
        // SAFETY: each object is this function's own, and is given up once.
        unsafe {
            let created = self.create_virtual(device, GRANULARITY)?;
            let _release = undo(|| self.api.hipMemRelease(created as _));
            let imported = self.import_virtual(self.export_virtual(created)?.as_fd())?;
            let _release = undo(|| self.api.hipMemRelease(imported as _));
            self.unmap_virtual(self.map_virtual(imported, GRANULARITY, device)?, GRANULARITY)
        }
    }
}
