//! Operations on words, as a kernel of one thread.
//!
//! HIP's own write-value and wait-value calls do not fit: a capture does not record them, so they run at once,
//! and they are documented only for signal memory, which no peer can map.

use std::slice;

use bytemuck::{Pod, Zeroable};
use symgpu_hal::Result;
use symgpu_hal::driver::Undo;
use symgpu_hal::raw::{Launch, Modules, Ordinal, RawArguments, RawKernel, RawStream, Source, WordOp};

use crate::Rocm;

const BATCH: usize = 8;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Batch {
    count: u64,
    /// Kind, address and value.
    operations: [[u64; 3]; BATCH],
}

impl Batch {
    fn new(ops: &[WordOp]) -> Self {
        let mut batch = Self { count: ops.len() as u64, ..Self::zeroed() };
        for (slot, op) in batch.operations.iter_mut().zip(ops) {
            *slot = match *op {
                WordOp::Write(address, value) => [0, address, value],
                WordOp::WaitEqual(address, value) => [1, address, value],
                WordOp::WaitAtLeast(address, value) => [2, address, value],
            };
        }
        batch
    }
}

impl Rocm {
    pub(crate) unsafe fn launch_word_ops(&self, stream: RawStream, ops: &[WordOp]) -> Result<()> {
        let kernel = self.word_kernel(stream.device)?;
        let field = 0..size_of::<Batch>();
        ops.chunks(BATCH).try_for_each(|ops| {
            let batch = Batch::new(ops);
            let arguments =
                RawArguments { bytes: bytemuck::bytes_of(&batch), fields: slice::from_ref(&field) };
            // SAFETY: the argument is the kernel's one parameter, and the caller keeps the words valid.
            unsafe { self.launch(stream, kernel, &Launch::new(1, 1), arguments) }
        })
    }

    /// The module is loaded on first use and stays.
    fn word_kernel(&self, device: Ordinal) -> Result<RawKernel> {
        let card = self.card(device)?;
        if let Some(&kernel) = card.word_kernel.get() {
            return Ok(kernel);
        }
        let _alone = card.loading_word_kernel.lock();
        if let Some(&kernel) = card.word_kernel.get() {
            return Ok(kernel);
        }
        let image = self.compile(device, &Source::new("words.hip", include_str!("words.hip")))?;
        // SAFETY: the image is the compiler's, and nothing has used the module when it is unloaded.
        unsafe {
            let module = self.load_module(device, &image)?;
            let loaded = Undo::new(|| self.unload_module(module));
            let (kernel, _) = self.kernel(module, "symgpu_word_ops")?;
            loaded.cancel();
            Ok(*card.word_kernel.get_or_init(|| kernel))
        }
    }
}
