//! The memory that an allocation can still get when the driver has none: what is about to be freed, and idle heaps.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::lifetime::Place;
use crate::platform::Platform;
use crate::raw::{Ordinal, Release};
use crate::timeline::Uses;

/// One rank's symmetric heap, as the allocator sees it.
pub trait Reclaim: Send + Sync {
    /// The device of this rank's copy.
    fn device(&self) -> Ordinal;

    /// The bytes that it has from the driver.
    fn reserved(&self) -> usize;

    /// Gives up the segments that no rank uses, and returns the size of those that this rank does not use.
    fn evict_idle(&self) -> usize;

    /// Unmaps the segments that another rank has given up.
    fn follow_evictions(&self);
}

pub(crate) struct Reclaimable {
    /// For each device, and last for pinned memory: bytes that go back once the queued work on them is done.
    dropped: Vec<AtomicUsize>,
    heaps: Mutex<Vec<Weak<dyn Reclaim>>>,
}

impl Reclaimable {
    fn counter(&self, place: Place) -> &AtomicUsize {
        &self.dropped[if let Place::Device(device) = place { device } else { self.dropped.len() - 1 }]
    }

    pub fn dropped(&self, place: Place) -> usize {
        self.counter(place).load(Ordering::Acquire)
    }

    pub fn add_heap(&self, heap: Weak<dyn Reclaim>) {
        let mut heaps = self.heaps.lock();
        heaps.retain(|heap| heap.strong_count() > 0);
        heaps.push(heap);
    }

    fn heaps(&self) -> Vec<Arc<dyn Reclaim>> {
        self.heaps.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn in_heaps(&self, device: Ordinal) -> usize {
        self.heaps().iter().filter(|heap| heap.device() == device).map(|heap| heap.reserved()).sum()
    }

    /// Takes back the idle heap segments of `device`, and returns how many bytes of segments may come free.
    pub fn evict(&self, device: Ordinal) -> usize {
        let heaps = self.heaps();
        let bytes = heaps.iter().filter(|heap| heap.device() == device).map(|heap| heap.evict_idle()).sum();
        // Memory is free only when no rank maps it. The ranks of other processes notice by themselves.
        heaps.iter().for_each(|heap| heap.follow_evictions());
        bytes
    }
}

impl Platform {
    pub(crate) fn reclaimable(&self) -> Arc<Reclaimable> {
        let dropped = || (0..=self.device_count()).map(|_| AtomicUsize::new(0)).collect();
        self.extension(|| Reclaimable { dropped: dropped(), heaps: Mutex::default() })
    }

    /// As [`after`](Self::after), for an `action` that gives `bytes` of memory back.
    pub(crate) fn give_back_after(
        &self,
        uses: Uses,
        place: Place,
        bytes: usize,
        action: impl FnOnce() + Send + 'static,
    ) {
        let reclaimable = self.reclaimable();
        reclaimable.counter(place).fetch_add(bytes, Ordering::AcqRel);
        self.after(uses, move || {
            action();
            reclaimable.counter(place).fetch_sub(bytes, Ordering::AcqRel);
        });
    }

    /// Gives memory that was dropped up to `timeout` to get back to the driver.
    pub(crate) fn await_frees(&self, timeout: Duration) {
        self.collect();
        let (reclaimable, frees) = (self.reclaimable(), self.frees());
        // Otherwise the deferred-free queue holds no device memory, and what has to wait there is not worth the time.
        let frees_wait = self.backend().release_waits(0, Release::Segment);
        self.wait_briefly(timeout, || {
            reclaimable.dropped.iter().all(|bytes| bytes.load(Ordering::Acquire) == 0)
                && if frees_wait { frees.is_empty() } else { frees.is_idle(self) }
        });
    }
}
