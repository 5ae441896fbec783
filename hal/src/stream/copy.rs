//! Copies and fills between buffers.

use bytemuck::Pod;
use symgpu_base::error::{Error, Result};

use crate::raw::{Direction, Pattern};
use crate::stream::queue::Stream;
use crate::submit::Usage;
use crate::view::{AsView, AsViewMut, View};

impl Stream {
    /// Queues a copy between two ranges of equal length. Each may be on any device, or pinned.
    #[track_caller]
    #[inline]
    pub fn copy<T: Pod>(&self, to: &mut impl AsViewMut<T>, from: &impl AsView<T>) -> Result<()> {
        self.platform().call("Stream::copy", || {
            let (to, from) = (to.view_mut().into_view(), from.view());
            require_equal_lengths(to.len(), from.len())?;
            self.copy_bytes(to.as_bytes(), from.as_bytes())
        })
    }

    /// Queues setting every element to `value`.
    #[track_caller]
    pub fn fill<T: Pod>(&self, to: &mut impl AsViewMut<T>, value: T) -> Result<()> {
        self.platform().call("Stream::fill", || {
            self.fill_bytes(to.view_mut().into_view().as_bytes(), bytemuck::bytes_of(&value))
        })
    }

    /// Copies between ranges of one size. The caller may write `to`.
    pub(crate) fn copy_bytes(&self, to: View<'_, u8>, from: View<'_, u8>) -> Result<()> {
        if to.overlaps(&from) {
            return Err(overlap());
        }
        let mut usage = Usage::new();
        usage.touch(to).read(from).cross_devices();
        if to.is_pinned() && from.is_pinned() {
            self.check_usage(&usage)?;
            return self.copy_through_device(to, from);
        }
        if let Some(ends) = self.ends_across_devices(to, from) {
            self.check_usage(&usage)?;
            return self.copy_across_devices(&usage, ends, to.len());
        }
        self.enqueue(&usage, |backend, stream| {
            if to.is_empty() {
                return Ok(());
            }
            // SAFETY: the ranges are in bounds and apart, and `usage` keeps them.
            unsafe { backend.copy(stream, to.address(), from.address(), to.len(), direction(to, from)) }
        })
    }

    /// A driver copies between pinned ranges on the calling thread, after waiting for the stream.
    fn copy_through_device(&self, to: View<'_, u8>, from: View<'_, u8>) -> Result<()> {
        const PART: usize = 4 << 20;
        let between = self.alloc::<u8>(to.len().min(PART))?;
        to.chunks(PART).zip(from.chunks(PART)).try_for_each(|(to, from)| {
            let between = between.slice(..to.len())?;
            self.copy_bytes(between, from)?;
            self.copy_bytes(to, between)
        })
    }

    fn fill_bytes(&self, to: View<'_, u8>, element: &[u8]) -> Result<()> {
        if to.is_empty() {
            return self.enqueue(Usage::new().touch(to), |_, _| Ok(()));
        }
        match pattern(element).filter(|pattern| to.address().is_multiple_of(pattern.width() as u64)) {
            Some(pattern) if !to.is_pinned() => self.enqueue(Usage::new().touch(to), |backend, stream| {
                // SAFETY: the range is in bounds and aligned, and the usage keeps it.
                unsafe { backend.fill(stream, to.address(), pattern, to.len() / pattern.width()) }
            }),
            _ => self.fill_by_doubling(to, element),
        }
    }

    /// Uploads a run of elements, then copies what is filled so far after itself.
    fn fill_by_doubling(&self, to: View<'_, u8>, element: &[u8]) -> Result<()> {
        let seed = element.repeat(to.len().min(64 << 10).div_ceil(element.len()));
        self.write_bytes(to.slice(..seed.len())?, &seed)?;
        let mut filled = seed.len();
        while filled < to.len() {
            let step = filled.min(to.len() - filled);
            self.copy_bytes(to.slice(filled..filled + step)?, to.slice(..step)?)?;
            filled += step;
        }
        Ok(())
    }
}

/// The error for a copy whose ranges overlap.
pub fn overlap() -> Error {
    Error::invalid("the source and the destination overlap; copy through another buffer")
}

/// Refuses a copy between ranges of these lengths unless they are equal.
pub fn require_equal_lengths(to: usize, from: usize) -> Result<()> {
    if to == from {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the lengths differ: the destination has {to} elements and the source {from}; slice the longer one"
    )))
}

/// The direction of a copy between these ranges.
#[inline]
pub fn direction(to: View<'_, u8>, from: View<'_, u8>) -> Direction {
    match (from.is_pinned(), to.is_pinned()) {
        (false, false) => Direction::DeviceToDevice,
        (true, false) => Direction::HostToDevice,
        (false, true) => Direction::DeviceToHost,
        (true, true) => Direction::HostToHost,
    }
}

/// The narrowest pattern that `element` repeats.
fn pattern(element: &[u8]) -> Option<Pattern> {
    let width = [1, 2, 4].into_iter().find(|&width| {
        element.len().is_multiple_of(width) && element.chunks(width).all(|chunk| chunk == &element[..width])
    })?;
    Some(match element[..width] {
        [byte] => Pattern::U8(byte),
        [a, b] => Pattern::U16(u16::from_ne_bytes([a, b])),
        _ => Pattern::U32(bytemuck::pod_read_unaligned(&element[..4])),
    })
}
