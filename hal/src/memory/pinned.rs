//! Host memory that devices reach directly.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::allocation::{Allocation, bytes_of};
use super::pool::Space;
use super::view::buffer_basics;
use crate::{Device, Error, ErrorKind, Pod, Result};

/// Elements in pinned host memory. Copies to and from it run at the bus's speed and do not hold up the host.
pub struct Pinned<T> {
    allocation: Arc<Allocation>,
    len: usize,
    element: PhantomData<T>,
}

buffer_basics!(Pinned);

impl Device {
    /// Allocates `len` zeroed elements of pinned memory, which every device of the platform can reach.
    #[track_caller]
    pub fn pinned<T: Pod>(&self, len: usize) -> Result<Pinned<T>> {
        self.platform().call("Device::pinned", || {
            let mut pinned = Pinned::unspecified(self, len)?;
            bytemuck::fill_zeroes(pinned.as_mut_slice()?);
            Ok(pinned)
        })
    }

    /// Allocates pinned memory that holds a copy of `values`.
    #[track_caller]
    pub fn pinned_from<T: Pod>(&self, values: &[T]) -> Result<Pinned<T>> {
        self.platform().call("Device::pinned_from", || {
            let mut pinned = Pinned::unspecified(self, values.len())?;
            pinned.as_mut_slice()?.copy_from_slice(values);
            Ok(pinned)
        })
    }
}

impl<T: Pod> Pinned<T> {
    /// Memory with whatever the driver or its last user left in it.
    pub(crate) fn unspecified(device: &Device, len: usize) -> Result<Self> {
        let allocation = device.pool(Space::Pinned).allocate(bytes_of::<T>(len)?, None)?;
        Ok(Self { allocation, len, element: PhantomData })
    }

    /// The elements, or [`ErrorKind::Busy`] while queued work or a graph uses the buffer.
    #[track_caller]
    pub fn as_slice(&self) -> Result<&[T]> {
        let start = self.access("Pinned::as_slice", false)?;
        // SAFETY: no work uses the memory, and work that writes it can only be queued through `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(start.as_ptr(), self.len) })
    }

    /// The elements, or [`ErrorKind::Busy`] while queued work or a graph uses the buffer.
    #[track_caller]
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        let start = self.access("Pinned::as_mut_slice", true)?;
        // SAFETY: no work uses the memory, and none can be queued while `self` is borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), self.len) })
    }

    #[track_caller]
    fn access(&self, operation: &'static str, writes: bool) -> Result<NonNull<T>> {
        let Allocation { platform, address, uses, .. } = &*self.allocation;
        platform.call(operation, || {
            let Some(start) = self.allocation.host() else { return Ok(NonNull::dangling()) };
            let in_graph = || Arc::strong_count(&self.allocation) > 1;
            if in_graph() {
                platform.collect();
            }
            if in_graph() {
                let cause = "a graph uses this pinned buffer; drop the graph and wait for its launches first";
                return Err(Error::new(ErrorKind::Busy, cause));
            }
            // Pairs with the drop of the last graph's share.
            fence(Ordering::Acquire);
            let uses = uses.snapshot();
            if !uses.are_over() {
                let cause = "queued work uses this pinned buffer; wait for its stream or an event first";
                return Err(Error::new(ErrorKind::Busy, cause));
            }
            platform.inspect(|inspector| {
                uses.acquire();
                match self.len * size_of::<T>() {
                    bytes if writes => inspector.host_write(*address, bytes),
                    bytes => inspector.host_read(*address, bytes),
                }
            });
            Ok(start.cast())
        })
    }
}
