//! Fills, as a kernel.
//!
//! HIP 6.3 keeps a queued fill's value in a ring, and a later fill overwrites it once the host is a lap ahead.

use symgpu_hal::Result;
use symgpu_hal::raw::{Address, Launch, Pattern, RawStream};

use crate::Rocm;

const THREADS: usize = 256;
const MOST_BLOCKS: usize = 1024;
/// Four stores for each thread.
const BLOCK_BYTES: usize = THREADS * 64;

impl Rocm {
    pub(crate) unsafe fn launch_fill(
        &self,
        stream: RawStream,
        to: Address,
        pattern: Pattern,
        count: usize,
    ) -> Result<()> {
        let repeated: u64 = match pattern {
            Pattern::U8(value) => u64::from(value) * 0x0101_0101_0101_0101,
            Pattern::U16(value) => u64::from(value) * 0x0001_0001_0001_0001,
            Pattern::U32(value) => u64::from(value) * 0x0000_0001_0000_0001,
        };
        let (kernel, bytes) = (self.own_kernels(stream.device)?.fill, count * pattern.width());
        let threads = bytes.div_ceil(16).clamp(1, THREADS);
        let launch = Launch::new(bytes.div_ceil(BLOCK_BYTES).clamp(1, MOST_BLOCKS) as u32, threads as u32);
        // SAFETY: these are the fields of `Fill`, and the caller keeps the range valid.
        unsafe { self.launch_own(stream, kernel, launch, [to, bytes as u64, repeated]) }
    }
}
