//! What symgpu's other crates need beyond the documented API. It may change in any release.
#![allow(missing_docs, missing_debug_implementations, reason = "each item is documented where it is defined")]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use easy_ext::ext;

pub use crate::buffer_basics;
pub use crate::device::exit::stop_if_exiting;
use crate::extend::{HostWords, SymmetricHandle, Usage};
use crate::lifetime::Uses;
pub use crate::lifetime::{Doorbell, Reach, Timeline, log_failure};
pub use crate::memory::allocation::{Allocation, size_in_bytes};
use crate::memory::pool::Space;
pub use crate::memory::symmetric::not_symmetric;
pub use crate::memory::view::{Readable, Writable};
use crate::raw::{Backend, Host, Inspector, RawStream};
pub use crate::stream::copy::{direction, overlap, require_equal_lengths};
use crate::{Device, Error, Event, Platform, Pod, Result, Stream, StreamOptions, Symmetric, View, ViewMut};

// Each method forwards to the crate's own of the same name.

#[ext(ErrorInternals)]
pub impl Error {
    fn with_code_of(self, original: &Error) -> Error {
        self.with_code_of(original)
    }
}

#[ext(PlatformInternals)]
pub impl Platform {
    fn host(&self) -> &dyn Host {
        self.host()
    }

    fn inspector(&self) -> Option<&dyn Inspector> {
        self.inspector()
    }

    #[inline]
    fn inspect(&self, tell: impl FnOnce(&dyn Inspector)) {
        self.inspect(tell);
    }

    fn require_same(&self, other: &Platform) -> Result<()> {
        self.require_same(other)
    }

    fn free(&self, reach: Reach, action: impl FnOnce(&dyn Backend) -> Result<()> + Send + 'static) {
        self.free_after(Uses::default(), reach, action);
    }

    /// Whether something that was dropped still waits for its queued work.
    fn has_deferred_drops(&self) -> bool {
        !self.cleanup().is_settled()
    }

    fn collect(&self) {
        self.collect();
    }

    fn await_frees(&self, patience: Duration) {
        self.await_frees(patience);
    }
}

#[ext(DeviceInternals)]
pub impl Device {
    fn allocate_pinned(&self, bytes: usize) -> Result<Arc<Allocation>> {
        self.pool(Space::Pinned).allocate(bytes, None)
    }

    fn expect_ranks(&self) {
        self.expect_ranks();
    }
}

#[ext(StreamInternals)]
pub impl Stream {
    fn owning(device: &Device, raw: RawStream, options: &StreamOptions) -> Stream {
        Self::owning(device, raw, options)
    }

    #[inline]
    fn enqueue<R>(
        &self,
        usage: &Usage<'_>,
        enqueue: impl FnOnce(&dyn Backend, RawStream) -> Result<R>,
    ) -> Result<R> {
        self.enqueue(usage, enqueue)
    }

    fn keep_for_queued(&self, usage: &Usage<'_>) {
        self.keep_for_queued(usage);
    }

    fn copy_bytes(&self, to: View<'_, u8>, from: View<'_, u8>) -> Result<()> {
        self.copy_bytes(to, from)
    }

    fn refuse_capture(&self) -> Result<()> {
        self.refuse_capture()
    }

    #[inline]
    fn timeline(&self) -> &Arc<Timeline> {
        self.timeline()
    }
}

#[ext(EventInternals)]
pub impl Event {
    fn poll(&self) -> Result<bool> {
        self.poll()
    }
}

#[ext(UsageInternals)]
pub impl<'a> Usage<'a> {
    #[inline]
    fn ring(&mut self, doorbell: Option<&'a Arc<Doorbell>>) -> &mut Self {
        self.ring(doorbell)
    }
}

#[ext(HostWordsInternals)]
pub impl HostWords {
    fn atomics(&self) -> &[AtomicU64] {
        self.atomics()
    }
}

#[ext(ViewInternals)]
pub impl<'a, T: Pod> View<'a, T> {
    #[inline]
    fn new(allocation: &'a Arc<Allocation>, len: usize) -> Self {
        Self::new(allocation, len)
    }

    #[inline]
    fn allocation(&self) -> &'a Arc<Allocation> {
        self.allocation()
    }
}

#[ext(ViewMutInternals)]
pub impl<'a, T: Pod> ViewMut<'a, T> {
    #[inline]
    fn new(view: View<'a, T>) -> Self {
        Self::new(view)
    }
}

#[ext(SymmetricInternals)]
pub impl<'a, T: Pod> Symmetric<'a, T> {
    #[inline]
    fn new(view: View<'a, T>, handle: SymmetricHandle) -> Symmetric<'a, T> {
        Self { view, handle }
    }
}
