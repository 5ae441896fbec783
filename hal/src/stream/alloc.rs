//! Allocating in stream order.

use std::sync::Arc;

use bytemuck::Pod;
use symgpu_base::error::Result;

use crate::allocator::Allocation;
use crate::memory::buffer::Buffer;
use crate::stream::queue::Stream;
use crate::view::AsView;

impl Stream {
    /// Allocates `len` elements with unspecified values, in stream order: another stream needs an event first.
    ///
    /// That lets it reuse memory which this stream's queued work has yet to finish with.
    #[track_caller]
    #[inline]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.platform().call("Stream::alloc", || {
            // A graph can be launched on any stream, so it takes no place in this one's order.
            Buffer::allocate(self.device(), len, (!self.is_capturing()).then(|| self.timeline()))
        })
    }

    /// Allocates `len` elements and queues their zeroing.
    #[track_caller]
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.platform().call("Stream::zeros", || {
            let mut buffer = self.alloc(len)?;
            self.fill(&mut buffer, T::zeroed())?;
            Ok(buffer)
        })
    }

    /// Device memory for the next piece of work alone. In a capture, all such work of a stream shares it.
    pub(crate) fn scratch(&self, bytes: usize) -> Result<Arc<Allocation>> {
        let allocate = || Ok(self.alloc::<u8>(bytes)?.view().allocation().clone());
        let Some(recording) = self.timeline().current_recording() else { return allocate() };
        let stream = self.timeline().raw;
        let known = recording
            .0
            .lock()
            .scratch
            .get(&stream)
            .cloned()
            .and_then(|any| any.downcast::<Allocation>().ok());
        if let Some(memory) = known.filter(|memory| memory.bytes >= bytes) {
            return Ok(memory);
        }
        let memory = allocate()?;
        recording.0.lock().scratch.insert(stream, memory.clone());
        Ok(memory)
    }
}
