//! Copies to and from ordinary host memory.
//!
//! They go through pinned memory of ours. A driver's own staging can block with no deadline, and a slice
//! that a device still used could not be handed back after a timeout.

use std::collections::VecDeque;

use super::copy::require_equal_lengths;
use crate::{AsView, AsViewMut, Buffer, Error, ErrorKind, Event, Pinned, Pod, Result, Stream, View};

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
                    format!("the host has no room for {} bytes; download in parts", from.size_in_bytes());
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
        self.platform().require_same(&to.allocation().platform)?;
        let throttled = values.len() > DEPTH * CHUNK && !self.is_capturing();
        let mut in_flight: VecDeque<Event> = VecDeque::new();
        for (index, chunk) in values.chunks(CHUNK).enumerate() {
            if let Some(oldest) = in_flight.pop_front_if(|_| index >= DEPTH) {
                oldest.synchronize()?;
            }
            let staged = self.device().pinned_from(chunk)?;
            self.copy_bytes(to.slice(index * CHUNK..index * CHUNK + chunk.len())?, staged.view())?;
            if throttled {
                in_flight.push_back(self.record()?);
            }
        }
        Ok(())
    }

    fn read_bytes(&self, values: &mut [u8], from: View<'_, u8>) -> Result<()> {
        let mut in_flight = VecDeque::new();
        let land = |(chunk, staged, arrived): (&mut [u8], Pinned<u8>, Event)| {
            arrived.synchronize()?;
            chunk.copy_from_slice(staged.as_slice()?);
            Ok(())
        };
        for (index, chunk) in values.chunks_mut(CHUNK).enumerate() {
            in_flight.pop_front_if(|_| index >= DEPTH).map_or(Ok(()), land)?;
            let staged = Pinned::unspecified(self.device(), chunk.len())?;
            self.copy_bytes(staged.view(), from.slice(index * CHUNK..index * CHUNK + chunk.len())?)?;
            in_flight.push_back((chunk, staged, self.record()?));
        }
        in_flight.into_iter().try_for_each(land)
    }
}
