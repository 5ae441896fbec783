//! Device memory.

use std::marker::PhantomData;
use std::sync::Arc;

use super::allocation::{Allocation, size_in_bytes};
use super::pool::Space;
use crate::buffer_basics;
use crate::lifetime::Timeline;
use crate::{Device, Pod, Result, Stream};

/// Elements in a device's memory.
///
/// Dropping it never blocks, and queued work and graphs that use it keep its memory.
///
/// ```
/// # symgpu_mock::Mock::new().run_platform(|platform| {
/// # let stream = platform.device(0)?.stream()?;
/// let mut values = stream.zeros::<f32>(4)?;
/// stream.fill(&mut values.slice_mut(2..)?, 1.5)?;
/// assert_eq!(stream.download(&values.slice(1..3)?)?, [0.0, 1.5]);
/// # Ok(()) }).unwrap();
/// ```
pub struct Buffer<T> {
    allocation: Arc<Allocation>,
    len: usize,
    element: PhantomData<T>,
}

buffer_basics!(Buffer);

impl<T: Pod> Buffer<T> {
    /// The first `len` elements of device memory that no other buffer holds.
    #[inline]
    pub(crate) fn from_allocation(allocation: Arc<Allocation>, len: usize) -> Self {
        Self { allocation, len, element: PhantomData }
    }

    #[inline]
    fn allocate(device: &Device, len: usize, stream: Option<&Arc<Timeline>>) -> Result<Self> {
        Ok(Self::from_allocation(device.pool(Space::Device).allocate(size_in_bytes::<T>(len)?, stream)?, len))
    }
}

impl Device {
    /// Allocates `len` elements with unspecified values, which any stream may use at once.
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.platform().call("Device::alloc", || Buffer::allocate(self, len, None))
    }
}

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
}
