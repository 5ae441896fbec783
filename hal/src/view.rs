//! Borrowed ranges of device, symmetric or pinned memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;
use symgpu_base::error::{Error, Result};

use crate::allocator::Allocation;
use crate::lifetime::Place;
use crate::raw::Address;

/// A range that work may read.
pub struct View<'a, T> {
    allocation: &'a Arc<Allocation>,
    /// In bytes.
    offset: usize,
    len: usize,
    element: PhantomData<&'a [T]>,
}

/// A range that work may write.
///
/// ```
/// # symgpu_mock::Mock::new().run_platform(|platform| {
/// # let stream = platform.device(0)?.stream()?;
/// let mut values = stream.upload(&[1, 2, 0, 0])?;
/// let (front, mut back) = values.slice_mut(..)?.split_at(2)?;
/// stream.copy(&mut back, &front)?;
/// assert_eq!(stream.download(&values)?, [1, 2, 1, 2]);
/// # Ok(()) }).unwrap();
/// ```
pub struct ViewMut<'a, T>(View<'a, T>);

/// A buffer or a view that work may read. Only symgpu's own types implement it.
pub trait AsView<T>: Readable<T> {
    /// All of it.
    fn view(&self) -> View<'_, T>;
}

/// A buffer or a view that work may write. Only symgpu's own types implement it.
pub trait AsViewMut<T>: AsView<T> + Writable {
    /// All of it.
    fn view_mut(&mut self) -> ViewMut<'_, T>;
}

// Calls write through the view of what they borrow mutably, so both traits are sealed. One seal with no parameter
// would not do: a crate may implement them for our types, with an element type of its own.
/// Seals [`AsView`].
pub trait Readable<T> {}
/// Seals [`AsViewMut`].
pub trait Writable {}

impl<T> Readable<T> for View<'_, T> {}
impl<T> Readable<T> for ViewMut<'_, T> {}
impl<T> Writable for ViewMut<'_, T> {}

impl<'a, T: Pod> View<'a, T> {
    /// The first `len` elements, which the allocation holds.
    #[inline]
    pub(crate) fn new(allocation: &'a Arc<Allocation>, len: usize) -> Self {
        debug_assert!(len * size_of::<T>() <= allocation.bytes);
        Self { allocation, offset: 0, len, element: PhantomData }
    }

    /// The `len` elements at `address`, which the caller keeps. `unowned` has address 0.
    #[inline]
    pub(crate) fn at(unowned: &'a Arc<Allocation>, address: Address, len: usize) -> Self {
        Self { allocation: unowned, offset: address as usize, len, element: PhantomData }
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its size in bytes.
    #[inline]
    pub fn size_in_bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    /// Where kernels see its first element. Only [`Usage::touch`](crate::extend::Usage::touch) keeps it valid.
    #[inline]
    pub fn address(&self) -> Address {
        self.allocation.address + self.offset as u64
    }

    /// Whether it is pinned host memory.
    #[inline]
    pub fn is_pinned(&self) -> bool {
        self.allocation.place == Place::Pinned
    }

    /// A part of it.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&start) => start as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len as u128,
        };
        if start > end || end > self.len as u128 {
            let cause = format!("the range {start}..{end} is out of bounds; keep it within 0..{}", self.len);
            return Err(Error::invalid(cause).during("slice"));
        }
        Ok(Self {
            offset: self.offset + start as usize * size_of::<T>(),
            len: (end - start) as usize,
            ..self
        })
    }

    /// Consecutive parts of `len` elements; the last may be shorter. A `len` of 0 gives none.
    pub fn chunks(self, len: usize) -> impl ExactSizeIterator<Item = Self> {
        (0..if len == 0 { 0 } else { self.len.div_ceil(len) }).map(move |index| {
            let start = index * len;
            Self { offset: self.offset + start * size_of::<T>(), len: len.min(self.len - start), ..self }
        })
    }

    /// The same bytes as elements of another type, which they must fit in size and alignment.
    pub fn cast<U: Pod>(self) -> Result<View<'a, U>> {
        let (bytes, size, align) = (self.size_in_bytes(), size_of::<U>(), align_of::<U>());
        if size == 0 || !bytes.is_multiple_of(size) || !self.address().is_multiple_of(align as u64) {
            return Err(Error::invalid(format!(
                "{bytes} bytes at offset {} are not whole elements of size {size} and alignment {align}",
                self.offset
            ))
            .during("cast"));
        }
        Ok(View { allocation: self.allocation, offset: self.offset, len: bytes / size, element: PhantomData })
    }

    /// The same range as bytes.
    #[inline]
    pub fn as_bytes(self) -> View<'a, u8> {
        View {
            allocation: self.allocation,
            offset: self.offset,
            len: self.size_in_bytes(),
            element: PhantomData,
        }
    }

    /// Whether the two ranges share a byte.
    #[inline]
    pub fn overlaps<U: Pod>(&self, other: &View<'_, U>) -> bool {
        let end = (self.address() + self.size_in_bytes() as u64)
            .min(other.address() + other.size_in_bytes() as u64);
        self.address().max(other.address()) < end && self.allocation.platform == other.allocation.platform
    }

    /// The same range, to write: for a library that has taken a caller's [`ViewMut`] apart.
    ///
    /// # Safety
    ///
    /// If it is pinned, the host holds no slice of it.
    pub unsafe fn assume_mut(self) -> ViewMut<'a, T> {
        ViewMut(self)
    }

    #[inline]
    pub(crate) fn allocation(&self) -> &'a Arc<Allocation> {
        self.allocation
    }
}

impl<'a, T: Pod> ViewMut<'a, T> {
    /// The caller holds the buffer exclusively for `'a`.
    #[inline]
    pub(crate) fn new(view: View<'a, T>) -> Self {
        Self(view)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A part of it, to read.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        self.0.slice(range)
    }

    /// A part of it, to write.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.0.slice(range).map(ViewMut)
    }

    /// The elements before `mid`, and those from it on.
    pub fn split_at(self, mid: usize) -> Result<(Self, Self)> {
        Ok((Self(self.0.slice(..mid)?), Self(self.0.slice(mid..)?)))
    }

    /// Consecutive parts of `len` elements; the last may be shorter. A `len` of 0 gives none.
    pub fn chunks(self, len: usize) -> impl ExactSizeIterator<Item = Self> {
        self.0.chunks(len).map(Self)
    }

    /// The same bytes as elements of another type, which they must fit in size and alignment.
    pub fn cast<U: Pod>(self) -> Result<ViewMut<'a, U>> {
        self.0.cast().map(ViewMut)
    }

    /// The same range as bytes.
    pub fn into_bytes(self) -> ViewMut<'a, u8> {
        ViewMut(self.0.as_bytes())
    }

    /// The same range, for [`Usage::touch`](crate::extend::Usage::touch) or to read.
    #[inline]
    pub fn into_view(self) -> View<'a, T> {
        self.0
    }
}

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for View<'_, T> {}

impl<T> AsView<T> for View<'_, T> {
    #[inline]
    fn view(&self) -> View<'_, T> {
        *self
    }
}

impl<T> AsView<T> for ViewMut<'_, T> {
    #[inline]
    fn view(&self) -> View<'_, T> {
        self.0
    }
}

impl<T> AsViewMut<T> for ViewMut<'_, T> {
    #[inline]
    fn view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut(self.0)
    }
}

impl<T: Pod> fmt::Debug for View<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}; {}] at {:#x}", std::any::type_name::<T>(), self.len, self.address())
    }
}

impl<T: Pod> fmt::Debug for ViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Gives a type with the fields `allocation` and `len` all that buffers have in common.
#[doc(hidden)]
#[macro_export]
macro_rules! buffer_basics {
    ($buffer:ident) => {
        impl<T: $crate::Pod> $buffer<T> {
            /// The number of elements.
            pub fn len(&self) -> usize {
                self.len
            }

            /// Whether it has no elements.
            pub fn is_empty(&self) -> bool {
                self.len == 0
            }

            /// A part of it, to read.
            pub fn slice(
                &self,
                range: impl std::ops::RangeBounds<usize>,
            ) -> $crate::Result<$crate::View<'_, T>> {
                $crate::AsView::view(self).slice(range)
            }

            /// A part of it, to write.
            pub fn slice_mut(
                &mut self,
                range: impl std::ops::RangeBounds<usize>,
            ) -> $crate::Result<$crate::ViewMut<'_, T>> {
                self.slice(range).map($crate::internal::ViewMutInternals::new)
            }

            /// Names it in the mock's reports.
            #[must_use]
            pub fn labelled(self, label: &str) -> Self {
                self.allocation.label(label);
                self
            }
        }

        impl<T> $crate::internal::Readable<T> for $buffer<T> {}
        impl<T> $crate::internal::Writable for $buffer<T> {}

        impl<T: $crate::Pod> $crate::AsView<T> for $buffer<T> {
            #[inline]
            fn view(&self) -> $crate::View<'_, T> {
                $crate::internal::ViewInternals::new(&self.allocation, self.len)
            }
        }

        impl<T: $crate::Pod> $crate::AsViewMut<T> for $buffer<T> {
            #[inline]
            fn view_mut(&mut self) -> $crate::ViewMut<'_, T> {
                $crate::internal::ViewMutInternals::new($crate::AsView::view(self))
            }
        }

        impl<T: $crate::Pod> $crate::Argument for $buffer<T> {
            #[inline]
            fn append_to<'a>(&'a self, arguments: &mut $crate::extend::Arguments<'a>) -> $crate::Result<()> {
                arguments.pointer($crate::AsView::view(self));
                Ok(())
            }
        }

        impl<T: $crate::Pod> std::fmt::Debug for $buffer<T> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_tuple(stringify!($buffer)).field(&$crate::AsView::view(self)).finish()
            }
        }
    };
}
