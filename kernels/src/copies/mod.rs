//! Copies that need a kernel: strided ones, and many in one launch.

#![allow(unexpected_cfgs, reason = "`inventory::submit!` names targets that older compilers do not know")]

mod batch;
mod plan;
mod strided;

pub use batch::CopyRange;
pub(crate) use batch::{Batch, Side};
pub use strided::StridedCopy;
use symgpu_hal::{AsView, AsViewMut, Pod, Result, Stream, View, ViewMut};
use symgpu_team::extend::Preload;

const FILE: &str = "copies";
const THREADS: u32 = 256;

// By a rank's first copy, a kernel of its peer may already be waiting for it, and a load would wait for that.
inventory::submit!(Preload::new(|device| batch::kernel(device).map(drop)));

/// Copies that a kernel makes, between memory of the stream's device and pinned memory. All can be captured.
///
/// ```
/// # use symgpu_kernels::{Copies, CopyRange};
/// # symgpu_mock::Mock::new().run_platform(|platform| {
/// # let stream = platform.device(0)?.stream()?;
/// let (from, mut to) = (stream.upload(&[1, 2, 3, 4])?, stream.alloc(4)?);
/// stream.copy_ranges(&mut to, &from, &[CopyRange::new(0, 3, 1), CopyRange::new(1, 0, 3)])?;
/// assert_eq!(stream.download(&to)?, [4, 1, 2, 3]);
/// # Ok(()) }).unwrap();
/// ```
pub trait Copies: sealed::Sealed {
    /// Queues a copy of a box of elements, with any strides and with its axes in any order.
    fn copy_strided<T: Pod, const N: usize>(
        &self,
        to: &mut impl AsViewMut<T>,
        from: &impl AsView<T>,
        copy: StridedCopy<N>,
    ) -> Result<()>;

    /// Queues a copy for each pair of destination and source, all in one launch and in no order.
    fn copy_many<'a, T: Pod>(
        &self,
        pairs: impl IntoIterator<Item = (ViewMut<'a, T>, View<'a, T>)>,
    ) -> Result<()>;

    /// Queues copies from parts of one buffer to parts of another, all in one launch and in no order.
    fn copy_ranges<T: Pod>(
        &self,
        to: &mut impl AsViewMut<T>,
        from: &impl AsView<T>,
        ranges: &[CopyRange],
    ) -> Result<()>;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for symgpu_hal::Stream {}
}

impl Copies for Stream {
    #[track_caller]
    fn copy_strided<T: Pod, const N: usize>(
        &self,
        to: &mut impl AsViewMut<T>,
        from: &impl AsView<T>,
        copy: StridedCopy<N>,
    ) -> Result<()> {
        self.platform().call("Stream::copy_strided", || {
            let (to, from) = (to.view_mut().into_view(), from.view());
            let axes = copy.axes(to, from)?;
            plan::launch(self, to.as_bytes(), from.as_bytes(), size_of::<T>(), &axes)
        })
    }

    #[track_caller]
    fn copy_many<'a, T: Pod>(
        &self,
        pairs: impl IntoIterator<Item = (ViewMut<'a, T>, View<'a, T>)>,
    ) -> Result<()> {
        self.platform().call("Stream::copy_many", || {
            Batch::of_pairs(pairs.into_iter().map(|(to, from)| (to.into_view(), from)))?.launch(self)
        })
    }

    #[track_caller]
    fn copy_ranges<T: Pod>(
        &self,
        to: &mut impl AsViewMut<T>,
        from: &impl AsView<T>,
        ranges: &[CopyRange],
    ) -> Result<()> {
        self.platform().call("Stream::copy_ranges", || {
            Batch::of_ranges(Side::local(to.view_mut().into_view()), Side::local(from.view()), ranges, None)?
                .launch(self)
        })
    }
}
