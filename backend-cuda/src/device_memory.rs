//! Device memory as virtual memory, because `cuMemFree` waits for every running kernel and `cuMemUnmap` does not.
//!
//! Virtual memory comes in pages of 2 MiB. Allocations of up to half a page share pages, as those of `cuMemAlloc` do.

use std::collections::{BTreeMap, HashMap};
use std::sync::OnceLock;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
};
use parking_lot::Mutex;
use range_alloc::RangeAllocator;
use symgpu_driver::{ScopeGuard, undo};
use symgpu_hal::raw::{ALIGNMENT, Address, Heaps, Ordinal, RawSegment, Sharing};
use symgpu_hal::{Error, Result};

use crate::Cuda;

/// One device's allocations.
#[derive(Default)]
pub(crate) struct DeviceMemory {
    has_virtual_memory: OnceLock<bool>,
    /// By address, each with its size.
    large: Mutex<HashMap<Address, (RawSegment, usize)>>,
    shared: Mutex<BTreeMap<Address, SharedPage>>,
}

struct SharedPage {
    segment: RawSegment,
    free: RangeAllocator<usize>,
    /// The size of each allocation, by offset.
    sizes: HashMap<usize, usize>,
}

impl SharedPage {
    fn take(&mut self, bytes: usize) -> Option<u64> {
        let offset = self.free.allocate_range(bytes).ok()?.start;
        self.sizes.insert(offset, bytes);
        Some(offset as u64)
    }
}

impl Cuda {
    /// Some virtual GPUs have none.
    pub(crate) fn has_virtual_memory(&self, device: Ordinal) -> bool {
        let ask = || self.has(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED as u32);
        self.state(device).is_ok_and(|state| *state.memory.has_virtual_memory.get_or_init(ask))
    }

    pub(crate) fn allocate_virtual(&self, device: Ordinal, bytes: usize) -> Result<Address> {
        let (memory, page_bytes) = (&self.state(device)?.memory, self.segment_granularity(device)?);
        if bytes > page_bytes / 2 {
            let bytes = bytes.next_multiple_of(page_bytes);
            let (address, segment) = self.map_new(device, bytes)?;
            memory.large.lock().insert(address, (segment, bytes));
            return Ok(address);
        }
        let (bytes, mut pages) = (bytes.max(1).next_multiple_of(ALIGNMENT), memory.shared.lock());
        loop {
            if let Some(address) = pages.iter_mut().find_map(|(start, page)| Some(start + page.take(bytes)?))
            {
                return Ok(address);
            }
            let (start, segment) = self.map_new(device, page_bytes)?;
            pages.insert(
                start,
                SharedPage { segment, free: RangeAllocator::new(0..page_bytes), sizes: HashMap::new() },
            );
        }
    }

    /// # Safety
    ///
    /// No queued work or graph uses the memory.
    pub(crate) unsafe fn free_virtual(&self, device: Ordinal, address: Address) -> Result<()> {
        let memory = &self.state(device)?.memory;
        if let Some((segment, bytes)) = memory.large.lock().remove(&address) {
            // SAFETY: the caller's promise.
            return unsafe { self.unmap_and_release(address, segment, bytes) };
        }
        let unknown = || Error::invalid(format!("{address:#x} is no allocation of device {device}"));
        let mut pages = memory.shared.lock();
        let (&start, page) = pages.range_mut(..=address).next_back().ok_or_else(unknown)?;
        let offset = (address - start) as usize;
        let bytes = page.sizes.remove(&offset).ok_or_else(unknown)?;
        page.free.free_range(offset..offset + bytes);
        if !page.sizes.is_empty() {
            return Ok(());
        }
        let (segment, page_bytes) = (page.segment, page.free.initial_range().end);
        pages.remove(&start);
        // SAFETY: this was the page's last allocation.
        unsafe { self.unmap_and_release(start, segment, page_bytes) }
    }

    fn map_new(&self, device: Ordinal, bytes: usize) -> Result<(Address, RawSegment)> {
        // Only memory that was created for export can be registered with a team of processes.
        let exportable =
            || self.has(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED as u32);
        let segment = self.create_segment(
            device,
            bytes,
            if exportable() { Sharing::Machine } else { Sharing::Process },
        )?;
        // SAFETY: the segment is new and has this size.
        unsafe {
            let created = undo(|| self.release_segment(segment));
            let address = self.map_segment(segment, bytes, device)?;
            ScopeGuard::into_inner(created);
            Ok((address, segment))
        }
    }

    /// # Safety
    ///
    /// The arguments are those of [`map_new`](Self::map_new), and nothing uses the memory.
    unsafe fn unmap_and_release(&self, address: Address, segment: RawSegment, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.unmap_segment(segment, bytes, segment.device, address).and(self.release_segment(segment))
        }
    }
}
