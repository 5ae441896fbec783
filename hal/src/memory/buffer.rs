//! Device memory.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use symgpu_base::error::Result;

use crate::allocator::{Allocation, Space, size_in_bytes};
use crate::buffer_basics;
use crate::device::Device;
use crate::timeline::Timeline;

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
    pub(crate) fn allocate(device: &Device, len: usize, stream: Option<&Arc<Timeline>>) -> Result<Self> {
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
