//! Copies to and from ordinary host memory.
//!
//! They go through pinned memory of ours. A driver's own staging can block with no deadline, and a slice
//! that a device still used could not be handed back after a timeout.

use bytemuck::Pod;
use smallvec::SmallVec;
use symgpu_base::error::{Error, ErrorKind, Result};
use symgpu_base::staging_threads::StagingThreads;

use crate::memory::buffer::Buffer;
use crate::memory::pinned::Pinned;
use crate::stream::copy::require_equal_lengths;
use crate::stream::event::Event;
use crate::stream::queue::Stream;
use crate::submit::Usage;
use crate::view::{AsView, AsViewMut, View};

const CHUNK: usize = 4 << 20;
/// Chunks in flight, which bounds the pinned memory that one transfer holds.
const DEPTH: usize = 4;

impl Stream {
    /// Allocates a buffer and queues a copy of `values` into it.
    #[track_caller]
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>> {
        self.platform().call("Stream::upload", || {
            let mut buffer = self.alloc(values.len())?;
            self.write(&mut buffer, values)?;
            Ok(buffer)
        })
    }

    /// Queues a copy of `values` into a range of the same length. A graph keeps the values as they are now.
    ///
    /// Past 16 MiB, it waits for the stream to take the earlier parts.
    #[track_caller]
    pub fn write<T: Pod>(&self, to: &mut impl AsViewMut<T>, values: &[T]) -> Result<()> {
        self.platform().call("Stream::write", || {
            let to = to.view_mut().into_view();
            require_equal_lengths(to.len(), values.len())?;
            self.write_bytes(
                to.as_bytes(),
                if size_of::<T>() == 0 { &[] } else { bytemuck::cast_slice(values) },
            )
        })
    }

    /// Waits for the stream and returns the elements.
    #[track_caller]
    pub fn download<T: Pod>(&self, from: &impl AsView<T>) -> Result<Vec<T>> {
        self.platform().call("Stream::download", || {
            let from = from.view();
            let mut values = bytemuck::allocation::try_zeroed_vec(from.len()).map_err(|()| {
                let cause =
                    format!("the host cannot allocate {} bytes; download in parts", from.size_in_bytes());
                Error::new(ErrorKind::OutOfMemory, cause)
            })?;
            self.read(&mut values, &from)?;
            Ok(values)
        })
    }

    /// Waits for the stream and copies a range into `values`, which has the same length.
    #[track_caller]
    pub fn read<T: Pod>(&self, values: &mut [T], from: &impl AsView<T>) -> Result<()> {
        self.platform().call("Stream::read", || {
            let from = from.view();
            require_equal_lengths(values.len(), from.len())?;
            self.refuse_capture()?;
            self.platform().require_same(&from.allocation().platform)?;
            match from.size_in_bytes() {
                0 => self.synchronize(),
                _ => self.read_bytes(bytemuck::cast_slice_mut(values), from.as_bytes()),
            }
        })
    }

    /// Copies `values` into a range of the same size, which the caller may write.
    pub(crate) fn write_bytes(&self, to: View<'_, u8>, values: &[u8]) -> Result<()> {
        self.check_usage(Usage::new().touch(to).cross_devices())?;
        let parts = values.len().div_ceil(CHUNK);
        // A graph keeps every part.
        let slots = if self.is_capturing() { parts } else { parts.min(DEPTH) };
        let _span =
            (parts > 1).then(|| tracing::debug_span!("staged upload", bytes = values.len()).entered());
        let mut ring = self.staging(slots, values.len())?;
        let mut threads = StagingThreads::new(self.platform(), values.len());
        let send = |ring: &mut [Slot], index: usize| {
            let slot = &mut ring[index % slots];
            self.copy_bytes(to.slice(index * CHUNK..index * CHUNK + slot.memory.len())?, slot.memory.view())?;
            slot.copied = (index + slots < parts).then(|| self.record()).transpose()?;
            Ok(())
        };
        for (index, part) in values.chunks(CHUNK).enumerate() {
            let slot = &mut ring[index % slots];
            slot.await_copy()?;
            slot.memory.resize(part.len())?;
            // SAFETY: the slot is sent only after the next call, and the threads are dropped before the ring.
            unsafe { threads.advance(slot.memory.as_mut_slice()?, part) };
            index.checked_sub(1).map_or(Ok(()), |filled| send(&mut ring, filled))?;
        }
        drop(threads);
        parts.checked_sub(1).map_or(Ok(()), |last| send(&mut ring, last))
    }

    fn read_bytes(&self, values: &mut [u8], from: View<'_, u8>) -> Result<()> {
        let parts = values.len().div_ceil(CHUNK);
        let slots = parts.min(DEPTH);
        let _span =
            (parts > 1).then(|| tracing::debug_span!("staged download", bytes = values.len()).entered());
        let mut ring = self.staging(slots, values.len())?;
        let mut sources = from.chunks(CHUNK);
        let mut fetch = |slot: &mut Slot| {
            let Some(from) = sources.next() else { return Ok(()) };
            slot.memory.resize(from.len())?;
            self.copy_bytes(slot.memory.view(), from)?;
            self.record().map(|event| slot.copied = Some(event))
        };
        ring.iter_mut().try_for_each(&mut fetch)?;
        // Earlier work may take long, and the staging threads would spin through it.
        ring[0].await_copy()?;
        let mut threads = StagingThreads::new(self.platform(), values.len());
        for (index, part) in values.chunks_mut(CHUNK).enumerate() {
            let slot = &mut ring[index % slots];
            slot.await_copy()?;
            // SAFETY: the slot is refilled only after the next call, and the threads are dropped before the ring.
            unsafe { threads.advance(part, slot.memory.as_slice()?) };
            index.checked_sub(1).map_or(Ok(()), |emptied| fetch(&mut ring[emptied % slots]))?;
        }
        Ok(())
    }

    /// Allocated up front, so that running out changes no memory.
    fn staging(&self, slots: usize, bytes: usize) -> Result<SmallVec<[Slot; 4]>> {
        let slot =
            |_| Ok(Slot { memory: Pinned::unspecified(self.device(), bytes.min(CHUNK))?, copied: None });
        (0..slots).map(slot).collect()
    }
}

/// Pinned memory that one part after another passes through.
struct Slot {
    memory: Pinned<u8>,
    copied: Option<Event>,
}

impl Slot {
    fn await_copy(&mut self) -> Result<()> {
        self.copied.take().map_or(Ok(()), |event| event.synchronize())
    }
}
