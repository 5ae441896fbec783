//! What can be passed to a kernel.

use std::fmt;
use std::mem::MaybeUninit;
use std::ops::Range;

use bytemuck::Pod;
use half::{bf16, f16};
use smallvec::SmallVec;
use symgpu_base::error::Result;

use crate::raw::RawArguments;
use crate::submit::Usage;
use crate::view::{AsView, View, ViewMut};

/// Something that a kernel can take: a number, a `bool`, a buffer or view (as a pointer), a team, or a [`ByValue`].
pub trait Argument {
    /// Adds its bytes, and notes what the launch must keep alive.
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()>;
}

/// What every driver accepts.
pub(crate) const MAX_ARGUMENT_BYTES: usize = 4096;

/// A launch's arguments as they are gathered.
pub struct Arguments<'a> {
    /// Written up to `len`, unless that is past the end.
    bytes: [MaybeUninit<u8>; MAX_ARGUMENT_BYTES],
    len: usize,
    fields: SmallVec<[Range<usize>; 16]>,
    usage: Usage<'a>,
    /// Whether a parameter leads to other ranks' memory, on which atomic instructions can lose updates.
    pub(crate) lacks_native_atomics: bool,
}

impl Default for Arguments<'_> {
    #[inline]
    fn default() -> Self {
        Self {
            bytes: [const { MaybeUninit::uninit() }; _],
            len: 0,
            fields: SmallVec::new(),
            usage: Usage::new(),
            lacks_native_atomics: false,
        }
    }
}

impl<'a> Arguments<'a> {
    /// Adds one parameter. A struct must have the layout and the alignment of the kernel's.
    #[inline]
    pub fn value<T: Pod>(&mut self, value: T) -> &mut Self {
        let start = self.len.next_multiple_of(align_of::<T>());
        let field = start..start + size_of::<T>();
        if field.end <= MAX_ARGUMENT_BYTES {
            if self.len < start {
                self.bytes[self.len..start].fill(MaybeUninit::new(0));
            }
            self.bytes[field.clone()].write_copy_of_slice(bytemuck::bytes_of(&value));
        }
        self.len = field.end;
        self.fields.push(field);
        self
    }

    /// Adds a pointer to `view`, and keeps its memory.
    #[inline]
    pub fn pointer<T: Pod>(&mut self, view: View<'a, T>) -> &mut Self {
        self.usage.touch(view);
        self.value(view.address())
    }

    /// Adds a parameter through which the kernel finds every rank's copy of `view`, and keeps that memory.
    #[inline]
    pub fn symmetric<T: Pod>(&mut self, handle: impl Pod, view: View<'a, T>) -> &mut Self {
        self.lacks_native_atomics |= view.allocation().peers().is_some_and(|peers| !peers.native_atomics);
        self.usage.touch(view);
        self.value(handle)
    }

    /// What the launch uses, for memory that a parameter refers to.
    #[inline]
    pub fn usage(&mut self) -> &mut Usage<'a> {
        &mut self.usage
    }

    /// The arguments and what they use, or their size if that is past the limit.
    #[inline]
    pub(crate) fn parts(&self) -> Result<(RawArguments<'_>, &Usage<'a>), usize> {
        // SAFETY: `value` has written every byte up to a `len` that fits.
        let bytes = unsafe { self.bytes.get(..self.len).ok_or(self.len)?.assume_init_ref() };
        Ok((RawArguments { bytes, fields: &self.fields }, &self.usage))
    }

    /// The bytes of each parameter, or none if together they are more than a kernel takes.
    pub(crate) fn usage_and_parameters(&self) -> (&Usage<'a>, Vec<&[u8]>) {
        let split = |(raw, _): (_, _)| {
            let RawArguments { bytes, fields } = raw;
            fields.iter().map(|field| &bytes[field.clone()]).collect()
        };
        (&self.usage, self.parts().map(split).unwrap_or_default())
    }
}

/// A `#[repr(C)]` struct or an array, passed as one parameter.
#[derive(Clone, Copy, Debug)]
pub struct ByValue<T>(pub T);

impl<T: Pod> Argument for ByValue<T> {
    #[inline]
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
        arguments.value(self.0);
        Ok(())
    }
}

macro_rules! scalars {
    ($($scalar:ty)*) => {$(
        impl Argument for $scalar {
            #[inline]
            fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
                arguments.value(*self);
                Ok(())
            }
        }
    )*};
}

scalars!(u8 i8 u16 i16 u32 i32 u64 i64 usize isize f16 bf16 f32 f64);

impl Argument for bool {
    #[inline]
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
        arguments.value(u8::from(*self));
        Ok(())
    }
}

impl<T: Pod> Argument for View<'_, T> {
    #[inline]
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
        arguments.pointer(*self);
        Ok(())
    }
}

impl<T: Pod> Argument for ViewMut<'_, T> {
    #[inline]
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
        arguments.pointer(self.view());
        Ok(())
    }
}

impl<A: Argument + ?Sized> Argument for &A {
    #[inline]
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
        (**self).append_to(arguments)
    }
}

impl<A: Argument + ?Sized> Argument for &mut A {
    #[inline]
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
        (**self).append_to(arguments)
    }
}

impl fmt::Debug for Arguments<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arguments").field("fields", &self.fields).finish_non_exhaustive()
    }
}
