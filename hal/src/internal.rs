//! What symgpu's other crates need beyond the documented API. It may change in any release.
#![allow(missing_docs, missing_debug_implementations, reason = "each item is documented where it is defined")]

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytemuck::Pod;
use easy_ext::ext;
use symgpu_base::error::Result;

use crate::allocator::pool::Space;
use crate::device::Device;
use crate::lifetime::resource::{Place, Resource};
use crate::memory::symmetric::{Symmetric, SymmetricHandle};
use crate::memory::words::HostWords;
use crate::platform::Platform;
use crate::raw::{Backend, Host, Inspector, Ordinal, RawStream, Release};
use crate::stream::event::Event;
use crate::stream::queue::{Stream, StreamOptions};
use crate::submit::usage::Usage;
use crate::view::{View, ViewMut};

pub use crate::allocator::allocation::{Allocation, size_in_bytes};
pub use crate::allocator::reclaim::Reclaim;
pub use crate::buffer_basics;
pub use crate::memory::symmetric::not_symmetric;
pub use crate::stream::copy::{direction, overlap, require_equal_lengths};
pub use crate::timeline::asleep::Asleep;
pub use crate::timeline::doorbell::Doorbell;
pub use crate::timeline::progress::Timeline;
pub use crate::view::{Readable, Writable};
pub use symgpu_base::error::log_failure;
pub use symgpu_base::exit::stop_if_exiting;

// A method with no comment forwards to the one of the same name, which is documented there.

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

    fn release(
        &self,
        what: Release,
        device: Ordinal,
        action: impl FnOnce(&dyn Backend) -> Result<()> + Send + 'static,
    ) {
        self.release(what, device, action);
    }

    /// Whether something that was dropped still waits for its queued work.
    fn has_deferred_drops(&self) -> bool {
        !self.drops().is_empty()
    }

    fn collect(&self) {
        self.collect();
    }

    fn await_frees(&self, timeout: Duration) {
        self.await_frees(timeout);
    }
}

#[ext(DeviceInternals)]
pub impl Device {
    fn allocate_pinned(&self, bytes: usize) -> Result<Arc<Allocation>> {
        self.pool(Space::Pinned).allocate(bytes, None)
    }

    /// Lets the backend prepare for ranks that make streams and graphs while their peers wait for them.
    fn expect_ranks(&self) -> Result<()> {
        self.platform().activity(self.ordinal()).has_had_team.store(true, Ordering::Release);
        self.platform().maintain(self.ordinal())
    }

    /// Counts a rank or a DMA table that queues work on the device, until the result is dropped. With several, the
    /// device's streams take the submit lock.
    fn add_queue_user(&self) -> Box<dyn Any + Send + Sync> {
        let activity = self.platform().activity(self.ordinal());
        activity.queue_users.fetch_add(1, Ordering::Relaxed);
        Box::new(scopeguard::guard(activity, |activity| {
            _ = activity.queue_users.fetch_sub(1, Ordering::Relaxed)
        }))
    }

    /// Lets allocations take back the heap's idle segments.
    fn add_heap(&self, heap: Weak<dyn Reclaim>) {
        self.platform().reclaimable().add_heap(heap);
    }

    fn with_reclaim<R>(
        &self,
        bytes: usize,
        missing: usize,
        timeout: Duration,
        ask: impl FnMut() -> Result<R>,
    ) -> Result<R> {
        self.pool(Space::Device).with_reclaim(bytes, missing, timeout, ask)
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
    fn new(view: View<'a, T>, handle: SymmetricHandle) -> Self {
        Self { view, handle }
    }
}

#[ext(AllocationInternals)]
pub impl Allocation {
    /// Whether it is on `device`, and stays valid for as long as it is kept.
    fn is_lasting_memory_of(&self, device: &Device) -> bool {
        *self.platform == *device.platform()
            && matches!(self.place, Place::Device(ordinal) if ordinal == device.ordinal())
            && !self.is_scoped()
    }
}
