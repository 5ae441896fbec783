//! Copies whose two ends are both in pinned host memory.
//!
//! `cuMemcpyAsync` makes such a copy on the calling thread, after waiting for the stream. A kernel makes it instead.

use std::collections::{BTreeMap, HashMap};

use parking_lot::{Mutex, RwLock};
use symgpu_driver::{ScopeGuard, undo};
use symgpu_hal::Result;
use symgpu_hal::raw::{Address, Direction, Launch, Modules, Ordinal, RawArguments, RawKernel, RawStream};

use crate::Cuda;

const THREADS: u32 = 512;
/// Enough loads in flight to fill PCIe.
const MOST_BLOCKS: usize = 16;
const BLOCK_BYTES: usize = THREADS as usize * 64;

#[derive(Default)]
pub(crate) struct HostCopies {
    /// The length of each range that `pin` has registered. A caller may take those for device memory.
    registered: RwLock<BTreeMap<Address, usize>>,
    kernels: Mutex<HashMap<Ordinal, RawKernel>>,
}

impl HostCopies {
    pub(crate) fn note_registered(&self, address: Address, bytes: usize) {
        self.registered.write().insert(address, bytes);
    }

    pub(crate) fn note_unregistered(&self, address: Address) {
        self.registered.write().remove(&address);
    }

    /// Whether the address is in a registered range.
    pub(crate) fn holds(&self, address: Address) -> bool {
        let registered = self.registered.read();
        registered.range(..=address).next_back().is_some_and(|(start, &bytes)| address - start < bytes as u64)
    }

    /// Whether both ends of a copy are in host memory.
    #[inline]
    pub(crate) fn applies(&self, to: Address, from: Address, direction: Direction) -> bool {
        match direction {
            Direction::DeviceToDevice => self.holds(to) && self.holds(from),
            Direction::HostToDevice => self.holds(to),
            Direction::DeviceToHost => self.holds(from),
            Direction::HostToHost => true,
        }
    }
}

impl Cuda {
    /// The module is loaded on first use and stays. Loading waits for running kernels, so `pin` does it ahead.
    pub(crate) fn host_copy_kernel(&self, device: Ordinal) -> Result<RawKernel> {
        if let Some(&kernel) = self.host_copies.kernels.lock().get(&device) {
            return Ok(kernel);
        }
        // SAFETY: the image is text, and nothing has used the module when it is unloaded.
        unsafe {
            let module = self.load_module(device, include_bytes!("host_copy.ptx"))?;
            let loaded = undo(|| self.unload_module(module));
            let (kernel, _) = self.kernel(module, "host_copy")?;
            let kept = *self.host_copies.kernels.lock().entry(device).or_insert(kernel);
            // Another thread may have loaded it meanwhile.
            if kept == kernel {
                ScopeGuard::into_inner(loaded);
            }
            Ok(kept)
        }
    }

    /// # Safety
    ///
    /// The ranges are pinned and apart, and stay valid until the work is done.
    #[cold]
    pub(crate) unsafe fn copy_within_host(
        &self,
        stream: RawStream,
        to: Address,
        from: Address,
        bytes: usize,
    ) -> Result<()> {
        let launch = Launch::new(bytes.div_ceil(BLOCK_BYTES).min(MOST_BLOCKS) as u32, THREADS);
        let words = [to, from, bytes as u64].map(u64::to_ne_bytes);
        let arguments = RawArguments { bytes: words.as_flattened(), fields: &[0..8, 8..16, 16..24] };
        // SAFETY: these are the kernel's parameters, and the caller keeps the ranges valid.
        unsafe { self.launch(stream, self.host_copy_kernel(stream.device)?, &launch, arguments) }
    }
}
