//! Device and pinned memory, both from the host's allocator.

use std::alloc::{self, Layout};
use std::collections::HashMap;
use std::ptr::{self, NonNull};
use std::sync::Mutex;

use symgpu_hal::raw::{ALIGNMENT, Address, Memory, Ordinal, RawPinned};
use symgpu_hal::{Error, ErrorKind, Result};

use crate::Minimal;

pub const CAPACITY: usize = 1 << 30;

pub type Allocations = Mutex<HashMap<Address, Layout>>;

pub fn pointer(address: Address) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

fn room(allocations: &HashMap<Address, Layout>) -> usize {
    CAPACITY - allocations.values().map(Layout::size).sum::<usize>()
}

// SAFETY: the host's allocator gives ranges that do not overlap, and they live until they are freed.
unsafe impl Memory for Minimal {
    fn allocate(&self, device: Ordinal, bytes: usize) -> Result<Address> {
        Ok(self.allocate_pinned(device, bytes)?.address)
    }

    unsafe fn free(&self, _: Ordinal, address: Address) -> Result<()> {
        if let Some(layout) = self.memory.lock().unwrap().remove(&address) {
            // SAFETY: it was allocated with this layout, and the caller says that nothing uses it.
            unsafe { alloc::dealloc(pointer(address), layout) };
        }
        Ok(())
    }

    fn allocate_pinned(&self, _: Ordinal, bytes: usize) -> Result<RawPinned> {
        let mut allocations = self.memory.lock().unwrap();
        let full = || Error::new(ErrorKind::OutOfMemory, "the device is full");
        let layout = Layout::from_size_align(bytes, ALIGNMENT).ok();
        let layout = layout.filter(|_| bytes <= room(&allocations)).ok_or_else(full)?;
        // SAFETY: the safe layer never asks for zero bytes. Zeroing makes every byte fit to read.
        let host = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(full)?;
        let address = host.as_ptr().expose_provenance() as Address;
        allocations.insert(address, layout);
        Ok(RawPinned { host, address })
    }

    unsafe fn free_pinned(&self, device: Ordinal, pinned: RawPinned) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.free(device, pinned.address) }
    }

    fn free_memory(&self, _: Ordinal) -> Result<u64> {
        Ok(room(&self.memory.lock().unwrap()) as u64)
    }
}
