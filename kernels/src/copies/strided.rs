//! Describing a strided copy, and checking the description.

use symgpu_hal::{Error, Pod, Result, View};

use super::plan::Axis;

/// A box of elements with up to three axes, and where it lies in the source and in the destination.
///
/// Axes are listed from the slowest to the fastest, as in a C array, and strides are in elements. A side with no
/// strides is dense. Slice a buffer to start elsewhere than at its first element.
///
/// ```
/// # use symgpu_kernels::StridedCopy;
/// // A 4 by 5 by 6 corner of a 10 by 10 by 10 array, into a dense 6 by 4 by 5 one.
/// let copy = StridedCopy::new([4, 5, 6]).source_strides([100, 10, 1]).permute([2, 0, 1]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct StridedCopy<const N: usize> {
    extents: [usize; N],
    order: [usize; N],
    source: Option<[usize; N]>,
    destination: Option<[usize; N]>,
}

impl<const N: usize> StridedCopy<N> {
    /// A box with these extents along the source's axes.
    pub fn new(extents: [usize; N]) -> Self {
        const { assert!(N >= 1 && N <= 3, "a strided copy has 1 to 3 axes") };
        Self { extents, order: std::array::from_fn(|axis| axis), source: None, destination: None }
    }

    /// Sets the source's strides. Elements may be read more than once, so 0 repeats them along an axis.
    pub fn source_strides(self, strides: [usize; N]) -> Self {
        Self { source: Some(strides), ..self }
    }

    /// Sets the strides along the destination's own axes. Each must step past all that the smaller ones cover.
    pub fn destination_strides(self, strides: [usize; N]) -> Self {
        Self { destination: Some(strides), ..self }
    }

    /// Makes axis `i` of the destination axis `order[i]` of the source, as NumPy's `transpose` does.
    pub fn permute(self, order: [usize; N]) -> Self {
        Self { order, ..self }
    }

    /// The axes with their strides in elements, if the box fits both ends.
    pub(super) fn axes<T: Pod>(&self, to: View<'_, T>, from: View<'_, T>) -> Result<[Axis; N]> {
        let Self { extents, order, .. } = *self;
        if !(0..N).all(|axis| order.contains(&axis)) {
            return Err(Error::invalid(format!(
                "{order:?} is no permutation; name each axis below {N} once"
            )));
        }
        let permuted = order.map(|axis| extents[axis]);
        let source = self.source.unwrap_or_else(|| dense(extents));
        let destination = self.destination.unwrap_or_else(|| dense(permuted));
        if !extents.contains(&0) {
            let read = reach("source", from, extents, source)?;
            let written = reach("destination", to, permuted, destination)?;
            require_distinct(permuted, destination)?;
            if written.overlaps(&read) {
                return Err(Error::invalid(
                    "the source and the destination overlap; copy through another buffer",
                ));
            }
        }
        Ok(std::array::from_fn(|axis| Axis {
            extent: permuted[axis],
            to: destination[axis],
            from: source[order[axis]],
        }))
    }
}

/// An overflow saturates, and is then out of range.
fn dense<const N: usize>(extents: [usize; N]) -> [usize; N] {
    std::array::from_fn(|axis| extents[axis + 1..].iter().fold(1, |size: usize, &it| size.saturating_mul(it)))
}

/// The part of `view` from the box's first element to its last.
fn reach<'a, T: Pod, const N: usize>(
    end: &str,
    view: View<'a, T>,
    extents: [usize; N],
    strides: [usize; N],
) -> Result<View<'a, T>> {
    let steps = extents.into_iter().zip(strides).map(|(extent, stride)| (extent - 1).saturating_mul(stride));
    let len = steps.fold(1, usize::saturating_add);
    view.slice(..len).map_err(|_| {
        Error::invalid(format!(
            "the {end} is out of range: extents {extents:?} with strides {strides:?} need {len} elements, and it \
             has {}",
            view.len()
        ))
    })
}

fn require_distinct<const N: usize>(extents: [usize; N], strides: [usize; N]) -> Result<()> {
    let mut axes: [_; N] = std::array::from_fn(|axis| (strides[axis], extents[axis]));
    axes.sort_unstable();
    let mut covered = 1;
    for (stride, extent) in axes.into_iter().filter(|&(_, extent)| extent > 1) {
        if stride < covered {
            return Err(Error::invalid(format!(
                "the destination's strides {strides:?} overlap with extents {extents:?}; make the stride {stride} \
                 at least {covered}"
            )));
        }
        covered += (extent - 1) * stride;
    }
    Ok(())
}
