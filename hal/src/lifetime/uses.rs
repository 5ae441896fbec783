//! The queued work that uses one resource.

use std::mem::{self, ManuallyDrop};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Timeline;
use crate::Result;
use crate::raw::RawStream;

/// For each stream, the last work that uses a resource.
#[derive(Clone, Default)]
pub(crate) struct Uses(SmallVec<[(Arc<Timeline>, u64); 2]>);

impl Uses {
    pub fn of(timeline: &Arc<Timeline>, number: u64) -> Self {
        Self(smallvec::smallvec![(timeline.clone(), number)])
    }

    #[inline]
    pub fn note(&mut self, timeline: &Arc<Timeline>, number: u64) {
        match self.0.iter_mut().find(|(user, _)| Arc::ptr_eq(user, timeline)) {
            Some((_, last)) => *last = number,
            None => {
                self.0.retain(|(user, last)| !user.is_known_done(*last));
                self.0.push((timeline.clone(), number));
            }
        }
    }

    /// Whether all uses are over, or queued on `stream` and so ahead of its next work. It makes no driver call.
    #[inline]
    pub fn are_known_before(&self, stream: Option<&Arc<Timeline>>) -> bool {
        self.0.iter().all(|(user, last)| is(stream, user) || user.is_known_done(*last))
    }

    /// As [`are_known_before`](Self::are_known_before), asking the driver where needed.
    pub fn are_before(&self, stream: Option<&Arc<Timeline>>) -> bool {
        self.0.iter().all(|(user, last)| is(stream, user) || user.is_done(*last))
    }

    pub fn are_over(&self) -> bool {
        self.are_before(None)
    }

    /// As [`are_over`](Self::are_over), and not misled by a stream that another thread is queueing on.
    pub fn are_over_patiently(&self) -> bool {
        self.0.iter().all(|(user, last)| user.is_done_patiently(*last))
    }

    /// Holds `follower`, on which the caller is queueing, until the uses are over.
    pub fn precede(&self, follower: RawStream) -> Result<()> {
        let mut others = self.0.iter().filter(|(user, _)| user.raw != follower);
        others.try_for_each(|(user, last)| user.precede(*last, follower))
    }

    /// Lets a checker know that this thread relies on the uses being over.
    pub fn acquire(&self) {
        self.0.iter().for_each(|(user, _)| user.acquire());
    }
}

#[inline]
fn is(stream: Option<&Arc<Timeline>>, user: &Arc<Timeline>) -> bool {
    stream.is_some_and(|stream| Arc::ptr_eq(stream, user))
}

/// The [`Uses`] of a resource that threads share. Most meet one stream, and for that one a note takes no lock.
#[derive(Default)]
pub(crate) struct UseLog {
    /// Null, or a share of an `Arc`, which stays until [`take`](Self::take).
    first: AtomicPtr<Timeline>,
    /// Written only under the lock of `first`.
    first_last: AtomicU64,
    others: Mutex<Uses>,
}

impl UseLog {
    #[inline]
    pub fn new(mut uses: Uses) -> Self {
        let (first, last) = uses.0.pop().map_or((ptr::null(), 0), |(user, last)| (Arc::into_raw(user), last));
        Self { first: first.cast_mut().into(), first_last: last.into(), others: uses.into() }
    }

    /// The caller holds the lock of `timeline`.
    #[inline]
    pub fn note(&self, timeline: &Arc<Timeline>, number: u64) {
        if ptr::eq(self.first.load(Ordering::Relaxed), Arc::as_ptr(timeline)) {
            self.first_last.store(number, Ordering::Release);
        } else {
            self.note_slowly(timeline, number);
        }
    }

    #[inline(never)]
    fn note_slowly(&self, timeline: &Arc<Timeline>, number: u64) {
        let mut others = self.others.lock();
        if self.first.load(Ordering::Relaxed).is_null() {
            self.first_last.store(number, Ordering::Relaxed);
            self.first.store(Arc::into_raw(timeline.clone()).cast_mut(), Ordering::Relaxed);
        } else {
            others.note(timeline, number);
        }
    }

    pub fn snapshot(&self) -> Uses {
        let others = self.others.lock();
        let (mut uses, first) = (others.clone(), self.first.load(Ordering::Relaxed));
        if !first.is_null() {
            // SAFETY: `self` holds a share, and this makes one more.
            let first = ManuallyDrop::new(unsafe { Arc::from_raw(first) });
            uses.0.push((Arc::clone(&first), self.first_last.load(Ordering::Acquire)));
        }
        uses
    }

    #[inline]
    pub fn take(&mut self) -> Uses {
        let (mut uses, first) = (mem::take(self.others.get_mut()), mem::take(self.first.get_mut()));
        if !first.is_null() {
            // SAFETY: this was the share that `self` held.
            uses.0.push((unsafe { Arc::from_raw(first) }, *self.first_last.get_mut()));
        }
        uses
    }
}

impl Drop for UseLog {
    #[inline]
    fn drop(&mut self) {
        if !self.first.get_mut().is_null() {
            self.take();
        }
    }
}
