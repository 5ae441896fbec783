//! Views of memory as matrices.

use bytemuck::Pod;
use half::{bf16, f16};
use symgpu_base::error::{Error, ErrorKind, Result};

use crate::raw::{MatrixLayout, Scalar};
use crate::view::{AsView, AsViewMut, View};

/// The libraries count in 32-bit integers.
const LARGEST_DIMENSION: usize = i32::MAX as usize;
/// No algorithm needs more, and each alignment has a plan of its own.
const USEFUL_ALIGNMENT: u64 = 16;

/// A type that matrices can hold: `f32`, [`f16`](struct@f16) or [`bf16`].
pub trait MatrixElement: Pod + sealed::Typed {}

mod sealed {
    pub trait Typed {
        const SCALAR: crate::raw::Scalar;
    }
}

macro_rules! elements {
    ($($element:ty => $scalar:ident),*) => {$(
        impl MatrixElement for $element {}
        impl sealed::Typed for $element {
            const SCALAR: Scalar = Scalar::$scalar;
        }
    )*};
}

elements!(f32 => F32, f16 => F16, bf16 => BF16);

/// A matrix, or a batch of them, that a multiply reads. It is stored row by row.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    pub(crate) bytes: View<'a, u8>,
    pub(crate) batch: usize,
    layout: MatrixLayout,
}

/// A matrix, or a batch of them, that a multiply writes. It is stored row by row.
#[derive(Debug)]
pub struct MatrixMut<'a>(pub(crate) Matrix<'a>);

impl<'a> Matrix<'a> {
    /// `rows` rows of `columns` elements, from the start of `memory`.
    pub fn new<T: MatrixElement>(memory: &'a impl AsView<T>, rows: usize, columns: usize) -> Self {
        Self::over(memory.view().as_bytes(), T::SCALAR, rows, columns)
    }

    pub(crate) fn over(bytes: View<'a, u8>, scalar: Scalar, rows: usize, columns: usize) -> Self {
        let layout = MatrixLayout {
            scalar,
            rows,
            columns,
            leading: columns,
            batch_stride: 0,
            transposed: false,
            alignment: 1,
        };
        Self { bytes, batch: 1, layout }
    }

    /// Sets the distance from one stored row to the next, in elements.
    #[must_use]
    pub fn leading(mut self, elements: usize) -> Self {
        self.layout.leading = elements;
        self
    }

    /// Makes it `count` matrices, `stride` elements apart. Without this, one matrix serves the whole batch.
    #[must_use]
    pub fn batched(mut self, count: usize, stride: usize) -> Self {
        self.batch = count;
        self.layout.batch_stride = if count > 1 { stride } else { 0 };
        self
    }

    /// Its transpose, in the same memory. A matrix that is stored column by column is described this way too.
    #[must_use]
    pub fn transposed(mut self) -> Self {
        self.layout.transposed ^= true;
        self
    }

    /// Its layout, if that fits its memory. `role` names it in errors.
    pub(crate) fn checked(&self, role: &str) -> Result<MatrixLayout> {
        let MatrixLayout { scalar, rows, columns, leading, batch_stride, .. } = self.layout;
        let batch = self.batch;
        if [rows, columns, leading, batch].into_iter().any(|count| count > LARGEST_DIMENSION) {
            let cause = format!(
                "{role} is {batch} of {rows} by {columns} with rows {leading} apart; keep each within \
                 {LARGEST_DIMENSION}"
            );
            return Err(Error::new(ErrorKind::LimitExceeded, cause));
        }
        if leading < columns {
            return Err(Error::invalid(format!(
                "the rows of {role} overlap: its leading dimension is {leading}; make it at least {columns}"
            )));
        }
        if self.bytes.is_pinned() {
            return Err(Error::invalid(format!("{role} is in pinned memory; copy it to the device first")));
        }
        if ![rows, columns, batch].contains(&0) {
            let span = (batch - 1) as u128 * batch_stride as u128 + self.layout.span(1) as u128;
            let len = self.bytes.len() / scalar.size();
            if span > len as u128 {
                return Err(Error::invalid(format!(
                    "{role} is out of range: its shape and strides reach {span} elements, and its memory has {len}"
                )));
            }
        }
        let starts = self.bytes.address() | batch_stride.wrapping_mul(scalar.size()) as u64;
        Ok(MatrixLayout { alignment: 1 << (starts | USEFUL_ALIGNMENT).trailing_zeros(), ..self.layout })
    }
}

impl<'a> MatrixMut<'a> {
    /// `rows` rows of `columns` elements, from the start of `memory`.
    pub fn new<T: MatrixElement>(memory: &'a mut impl AsViewMut<T>, rows: usize, columns: usize) -> Self {
        Self(Matrix::over(memory.view_mut().into_view().as_bytes(), T::SCALAR, rows, columns))
    }

    /// Sets the distance from one row to the next, in elements. What lies between rows is left alone.
    #[must_use]
    pub fn leading(self, elements: usize) -> Self {
        Self(self.0.leading(elements))
    }

    /// Makes it `count` matrices, `stride` elements apart: one after another, or side by side within the rows.
    #[must_use]
    pub fn batched(self, count: usize, stride: usize) -> Self {
        Self(self.0.batched(count, stride))
    }

    pub(crate) fn checked(&self, role: &str) -> Result<MatrixLayout> {
        let layout = self.0.checked(role)?;
        let (MatrixLayout { rows, columns, leading, batch_stride, .. }, batch) = (layout, self.0.batch);
        if batch > 1 && rows > 0 && columns > 0 {
            let side_by_side = batch_stride >= columns && (batch - 1) * batch_stride + columns <= leading;
            if batch_stride < layout.span(1) && !side_by_side {
                return Err(Error::invalid(format!(
                    "the matrices of {role} overlap: they are {batch_stride} elements apart; make that at least {}",
                    layout.span(1)
                )));
            }
        }
        Ok(layout)
    }
}
