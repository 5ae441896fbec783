//! What symgpu's other crates need beyond the documented API. It may change in any release.
#![allow(missing_docs, missing_debug_implementations, reason = "each item is documented where it is defined")]
#![allow(clippy::needless_arbitrary_self_type, reason = "`expose` treats the receiver as any argument")]

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytemuck::Pod;
use easy_ext::ext;
use symgpu_base::error::Result;

use crate::allocator::Space;
use crate::device::Device;
use crate::lifetime::{Place, Resource};
use crate::memory::symmetric::{Symmetric, SymmetricHandle};
use crate::memory::words::HostWords;
use crate::platform::Platform;
use crate::raw::{Backend, Host, Inspector, Ordinal, RawStream, Release};
use crate::stream::event::Event;
use crate::stream::queue::{Stream, StreamOptions};
use crate::submit::Usage;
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

/// Declares a trait whose methods forward to the crate's own of the same name, which are documented there.
/// A last block holds methods that only the trait has.
macro_rules! expose {
    ($name:ident $([$($generics:tt)*])? for $type:ty {
        $(fn $method:ident $(<$generic:ident>)? ($($argument:ident: $kind:ty),*) $(-> $result:ty)?;)*
        $({ $($own:tt)* })?
    }) => {
        #[ext($name)]
        pub impl $(<$($generics)*>)? $type {
            $(#[inline] fn $method $(<$generic>)? ($($argument: $kind),*) $(-> $result)? {
                Self::$method($($argument),*)
            })*
            $($($own)*)?
        }
    };
}

expose!(PlatformInternals for Platform {
    fn host(self: &Self) -> &dyn Host;
    fn inspector(self: &Self) -> Option<&dyn Inspector>;
    fn inspect(self: &Self, tell: impl FnOnce(&dyn Inspector));
    fn require_same(self: &Self, other: &Platform) -> Result<()>;
    fn release(self: &Self, what: Release, device: Ordinal, action: impl FnOnce(&dyn Backend) -> Result<()> + Send + 'static);
    fn collect(self: &Self);
    fn await_frees(self: &Self, timeout: Duration);
    {
        /// Whether something that was dropped still waits for its queued work.
        fn has_deferred_drops(&self) -> bool {
            !self.drops().is_empty()
        }
    }
});

expose!(StreamInternals for Stream {
    fn owning(device: &Device, raw: RawStream, options: &StreamOptions) -> Stream;
    fn enqueue<R>(self: &Self, usage: &Usage<'_>, enqueue: impl FnOnce(&dyn Backend, RawStream) -> Result<R>) -> Result<R>;
    fn keep_for_queued(self: &Self, usage: &Usage<'_>);
    fn copy_bytes(self: &Self, to: View<'_, u8>, from: View<'_, u8>) -> Result<()>;
    fn refuse_capture(self: &Self) -> Result<()>;
    fn timeline(self: &Self) -> &Arc<Timeline>;
});

expose!(EventInternals for Event {
    fn poll(self: &Self) -> Result<bool>;
});

expose!(UsageInternals['a] for Usage<'a> {
    fn ring(self: &mut Self, doorbell: Option<&'a Arc<Doorbell>>) -> &mut Self;
});

expose!(HostWordsInternals for HostWords {
    fn atomics(self: &Self) -> &[AtomicU64];
});

expose!(ViewInternals['a, T: Pod] for View<'a, T> {
    fn new(allocation: &'a Arc<Allocation>, len: usize) -> Self;
    fn allocation(self: &Self) -> &'a Arc<Allocation>;
});

expose!(ViewMutInternals['a, T: Pod] for ViewMut<'a, T> {
    fn new(view: View<'a, T>) -> Self;
});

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
