//! Host memory that devices reach directly.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use bytemuck::Pod;
use symgpu_base::error::{Error, ErrorKind, Result};

use crate::allocator::{Allocation, Pool, Space, size_in_bytes};
use crate::buffer_basics;
use crate::device::Device;

/// Elements in pinned host memory. Copies to and from it run at the bus's speed and do not hold up the host.
///
/// ```
/// # symgpu_mock::Mock::new().run_platform(|platform| {
/// # let stream = platform.device(0)?.stream()?;
/// let mut on_host = stream.device().pinned::<u32>(3)?;
/// stream.copy(&mut on_host, &stream.upload(&[1, 2, 3])?)?;
/// stream.synchronize()?; // While the copy is queued, `as_slice` gives `Busy`.
/// assert_eq!(on_host.as_slice()?, [1, 2, 3]);
/// # Ok(()) }).unwrap();
/// ```
pub struct Pinned<T> {
    allocation: Arc<Allocation>,
    len: usize,
    pool: Arc<Pool>,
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
        Self::from_pool(device.pool(Space::Pinned), len)
    }

    fn from_pool(pool: &Arc<Pool>, len: usize) -> Result<Self> {
        let allocation = pool.allocate(size_in_bytes::<T>(len)?, None)?;
        Ok(Self { allocation, len, pool: pool.clone(), element: PhantomData })
    }

    /// How many elements it can hold without moving.
    pub fn capacity(&self) -> usize {
        self.allocation.bytes.checked_div(size_of::<T>()).unwrap_or(usize::MAX)
    }

    /// Changes the length. The elements that stay keep their values, and new ones are zero.
    ///
    /// Shrinking keeps the memory. Growing is [`ErrorKind::Busy`] while queued work or a graph uses the buffer.
    #[track_caller]
    pub fn resize(&mut self, len: usize) -> Result<()> {
        match len.checked_sub(self.len) {
            None | Some(0) => self.len = len,
            Some(more) => bytemuck::fill_zeroes(self.grow("Pinned::resize", more)?),
        }
        Ok(())
    }

    /// Appends `values`, or is [`ErrorKind::Busy`] while queued work or a graph uses the buffer.
    #[track_caller]
    pub fn extend_from_slice(&mut self, values: &[T]) -> Result<()> {
        self.grow("Pinned::extend_from_slice", values.len()).map(|added| added.copy_from_slice(values))
    }

    /// Adds `more` elements and returns them. An error changes nothing.
    #[track_caller]
    fn grow(&mut self, operation: &'static str, more: usize) -> Result<&mut [T]> {
        let (old_len, pool) = (self.len, self.pool.clone());
        pool.platform.call(operation, || {
            let len =
                old_len.checked_add(more).ok_or_else(|| Error::invalid("the length overflows; add fewer"))?;
            if len > self.capacity() {
                let old = self.as_slice()?;
                // Doubling keeps a run of appends linear. Where that much is not to be had, the need may be.
                let doubled = Self::from_pool(&pool, len.max(old_len.saturating_mul(2)));
                let mut moved = doubled.or_else(|error| match len < old_len.saturating_mul(2) {
                    true => Self::from_pool(&pool, len),
                    false => Err(error),
                })?;
                moved.len = old_len;
                moved.as_mut_slice()?[..old_len].copy_from_slice(old);
                *self = moved;
            }
            self.len = len;
            let start = self.access(operation, true).inspect_err(|_| self.len = old_len)?;
            // SAFETY: as in `as_mut_slice`, and the range is within the capacity.
            Ok(unsafe { std::slice::from_raw_parts_mut(start.as_ptr().add(old_len), more) })
        })
    }

    /// The elements, or [`ErrorKind::Busy`] while queued work or a graph uses the buffer.
    ///
    /// If the work that wrote them depends on a team that has failed, it gives that failure, as its stream does.
    #[track_caller]
    pub fn as_slice(&self) -> Result<&[T]> {
        let start = self.access("Pinned::as_slice", false)?;
        // SAFETY: no work uses the memory, and work that writes it can only be queued through `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(start.as_ptr(), self.len) })
    }

    /// As [`as_slice`](Self::as_slice), to write.
    #[track_caller]
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        let start = self.access("Pinned::as_mut_slice", true)?;
        // SAFETY: no work uses the memory, and none can be queued while `self` is borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(start.as_ptr(), self.len) })
    }

    #[track_caller]
    fn access(&self, operation: &'static str, writes: bool) -> Result<NonNull<T>> {
        let Allocation { platform, address, uses, may_be_written, .. } = &*self.allocation;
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
            if !uses.are_over_after_calls() {
                let cause = "queued work uses this pinned buffer; wait for its stream or an event first";
                return Err(Error::new(ErrorKind::Busy, cause));
            }
            if may_be_written.load(Ordering::Relaxed) {
                uses.iter().try_for_each(|(stream, number)| stream.error_states.report_for(*number))?;
                may_be_written.store(!writes, Ordering::Relaxed);
            }
            platform.inspect(|inspector| {
                uses.acquire();
                match self.len * size_of::<T>() {
                    0 => {}
                    bytes if writes => inspector.host_write(*address, bytes),
                    bytes => inspector.host_read(*address, bytes),
                }
            });
            Ok(start.cast())
        })
    }
}
