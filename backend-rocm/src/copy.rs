//! Choosing between an SDMA engine and a kernel for each copy.
//!
//! All streams of a process share the engines, and a copy holds its engine while it waits for its stream. If that
//! stream waits for another copy that lands on the same engine, neither ends. So a copy goes to an engine only when
//! nothing ahead of it can wait. Any other is a kernel, which stays in its stream's own hardware queue.

use std::collections::HashSet;

use parking_lot::Mutex;
use symgpu_hal::Result;
use symgpu_hal::raw::{Address, Graphs, Launch, RawStream};

use crate::Rocm;
use crate::api::COPY_BY_ADDRESS;
use crate::status::NOT_READY;

const THREADS: usize = 256;
const MOST_BLOCKS: usize = 256;
/// Four loads and stores for each thread.
const BLOCK_BYTES: usize = THREADS * 64;

/// Which streams hold no work that can wait, without asking the runtime.
#[derive(Default)]
pub(crate) struct UnblockedStreams(Mutex<Sets>);

#[derive(Default)]
struct Sets {
    /// Streams that were idle, and have since got only copies, fills and writes of words.
    unblocked: HashSet<u64>,
    /// Streams that this backend created. Other libraries queue work on the rest unseen.
    own: HashSet<u64>,
}

impl UnblockedStreams {
    pub(crate) fn note_created(&self, stream: RawStream) {
        self.0.lock().own.insert(stream.id);
    }

    pub(crate) fn note_destroyed(&self, stream: RawStream) {
        let mut sets = self.0.lock();
        sets.own.remove(&stream.id);
        sets.unblocked.remove(&stream.id);
    }

    /// The stream gets work that may wait: a caller's kernel, a graph, or a wait for an event or a word.
    #[inline]
    pub(crate) fn note_may_wait(&self, stream: RawStream) {
        self.0.lock().unblocked.remove(&stream.id);
    }

    fn note_idle(&self, stream: RawStream) {
        let mut sets = self.0.lock();
        if sets.own.contains(&stream.id) {
            sets.unblocked.insert(stream.id);
        }
    }
}

impl Rocm {
    /// Whether a copy that is queued now is sure to start without waiting for anything but other copies.
    unsafe fn starts_unaided(&self, stream: RawStream) -> Result<bool> {
        // SAFETY: the caller's stream is live.
        if unsafe { self.is_capturing(stream) }? {
            return Ok(false);
        }
        if self.unblocked_streams.0.lock().unblocked.contains(&stream.id) {
            return Ok(true);
        }
        let _current = self.enter_relaxed(stream.device)?;
        // SAFETY: as above.
        match unsafe { (self.api.hipStreamQuery)(stream.id as _) } {
            0 => self.unblocked_streams.note_idle(stream),
            NOT_READY => {
                self.api.forget_last_error();
                return Ok(false);
            }
            status => return Err(self.api.failure("hipStreamQuery", status)),
        }
        Ok(true)
    }

    /// # Safety
    ///
    /// The ranges are apart and stay valid until the work is done. With `kernels_reach`, the stream's device has
    /// access to both.
    pub(crate) unsafe fn queue_copy(
        &self,
        stream: RawStream,
        [to, from]: [Address; 2],
        bytes: usize,
        kernels_reach: bool,
    ) -> Result<()> {
        let _current = self.enter(stream.device)?;
        // SAFETY: the caller's promise, and these are the fields of `Copy`.
        unsafe {
            let wants_kernel = kernels_reach && !self.starts_unaided(stream)?;
            // Without hiprtc there are no own kernels, and so no teams whose streams wait for each other.
            let Some(Ok(kernels)) = wants_kernel.then(|| self.own_kernels(stream.device)) else {
                return self.api.hipMemcpyAsync(to as _, from as _, bytes, COPY_BY_ADDRESS, stream.id as _);
            };
            let threads = bytes.div_ceil(16).clamp(16, THREADS);
            let launch = Launch::new(bytes.div_ceil(BLOCK_BYTES).min(MOST_BLOCKS) as u32, threads as u32);
            self.launch_own(stream, kernels.copy, launch, [to, from, bytes as u64])
        }
    }
}
