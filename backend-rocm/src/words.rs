//! Operations on words, as a kernel of one thread.
//!
//! HIP's own write-value and wait-value calls do not fit: a capture does not record them, so they run at once,
//! and they are documented only for signal memory, which no peer can map.

use bytemuck::{Pod, Zeroable};
use symgpu_hal::Result;
use symgpu_hal::raw::{Launch, RawStream, WordOp};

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
        let kernel = self.own_kernels(stream.device)?.word_ops;
        if !ops.iter().all(|op| matches!(op, WordOp::Write(..))) {
            self.unblocked_streams.note_may_wait(stream);
        }
        // SAFETY: a batch is the kernel's one parameter, and the caller keeps the words valid.
        ops.chunks(BATCH).try_for_each(|ops| unsafe {
            self.launch_own(stream, kernel, Launch::new(1, 1), Batch::new(ops))
        })
    }
}
