//! The copy engines behind DMA queues.

use smallvec::SmallVec;

use super::{Address, Direction, Ordinal, Priority, RawStream, Streams, WordOp};
use crate::Result;

/// One entry of a DMA queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Descriptor {
    /// Moves at most [`DmaQueues::max_descriptor_bytes`] between two ranges that do not overlap.
    Copy {
        /// Where the bytes go.
        to: Address,
        /// Where they come from.
        from: Address,
        /// How many there are.
        bytes: usize,
        /// What kind of memory each end is.
        direction: Direction,
    },
    /// Stores a 64-bit word, as a release at system scope of all earlier descriptors.
    Signal {
        /// The aligned word.
        at: Address,
        /// Its new value.
        value: u64,
    },
}

/// The engines that DMA queues feed. An engine is a [stream](Streams), so events order it against others.
///
/// The defaults use ordinary streams and copies, which is all that today's drivers offer. Kernels reach
/// them through a ring that a host thread drains. A backend that owns a hardware ring overrides both calls.
///
/// **Ordering.** An engine runs its descriptors in order.
///
/// # Safety
///
/// A descriptor touches only the ranges that it names.
pub unsafe trait DmaQueues: Streams {
    /// The most bytes that one descriptor moves. The safe layer splits longer transfers.
    fn max_descriptor_bytes(&self, _device: Ordinal) -> usize {
        1 << 30
    }

    /// Reserves an engine. It is destroyed as a stream is.
    fn create_dma_engine(&self, device: Ordinal) -> Result<RawStream> {
        self.create_stream(device, Priority::High)
    }

    /// Queues descriptors on an engine. There may be none.
    ///
    /// # Safety
    ///
    /// The engine is live, and the ranges stay valid until the work is done.
    unsafe fn submit_dma(&self, engine: RawStream, descriptors: &[Descriptor]) -> Result<()> {
        // Signals in a row share a call, which saves a twentieth of a small put's time.
        let mut writes = SmallVec::<[WordOp; 2]>::new();
        for (index, &descriptor) in descriptors.iter().enumerate() {
            match descriptor {
                // SAFETY: the caller's promise.
                Descriptor::Copy { to, from, bytes, direction } => unsafe {
                    self.copy(engine, to, from, bytes, direction)?;
                },
                Descriptor::Signal { at, value } => writes.push(WordOp::Write(at, value)),
            }
            let row_goes_on = matches!(descriptors.get(index + 1), Some(Descriptor::Signal { .. }));
            if writes.len() == writes.inline_size() || !writes.is_empty() && !row_goes_on {
                // SAFETY: the caller's promise.
                unsafe { self.word_ops(engine, &std::mem::take(&mut writes)) }?;
            }
        }
        Ok(())
    }
}
