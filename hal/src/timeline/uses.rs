//! The queued work that uses one resource.

use std::mem::{self, ManuallyDrop};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

use parking_lot::Mutex;
use symgpu_base::error::Result;

use crate::raw::RawStream;
use crate::timeline::Timeline;

/// A stream, and the number of its last work that uses a resource.
pub(crate) type Use = (Arc<Timeline>, u64);

/// For each stream, the last work that uses a resource. Most meet one stream, and then this is cheap to move.
#[derive(Clone, Default)]
pub(crate) struct Uses {
    first: Option<Use>,
    others: Vec<Use>,
}

impl Uses {
    pub fn of(timeline: &Arc<Timeline>, number: u64) -> Self {
        Self { first: Some((timeline.clone(), number)), others: Vec::new() }
    }

    #[inline]
    fn all(&self, holds: impl Fn(&Use) -> bool) -> bool {
        self.first.as_ref().is_none_or(&holds) && self.others.iter().all(holds)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Use> {
        self.first.iter().chain(&self.others)
    }

    /// The use on `stream`, for a caller that knows the others to be over.
    #[inline]
    pub fn into_use_on(self, stream: Option<&Arc<Timeline>>) -> Option<Use> {
        self.first.into_iter().chain(self.others).find(|(user, _)| is(stream, user))
    }

    /// Whether all uses are over, or queued on `stream` and so ahead of its next work. It makes no driver call.
    #[inline]
    pub fn are_known_before(&self, stream: Option<&Arc<Timeline>>) -> bool {
        self.all(|(user, last)| is(stream, user) || user.is_known_done(*last))
    }

    /// As [`are_known_before`](Self::are_known_before), asking the driver where needed.
    pub fn are_before(&self, stream: Option<&Arc<Timeline>>) -> bool {
        self.all(|(user, last)| is(stream, user) || user.is_done(*last))
    }

    pub fn are_over(&self) -> bool {
        self.are_before(None)
    }

    /// As [`are_over`](Self::are_over), and not misled by a stream that another thread is queueing on.
    pub fn are_over_after_calls(&self) -> bool {
        self.all(|(user, last)| user.is_done_after_call(*last))
    }

    /// Holds `follower`, on which the caller is queueing, until the uses are over.
    pub fn precede(&self, follower: RawStream) -> Result<()> {
        let mut others = self.iter().filter(|(user, _)| user.raw != follower);
        others.try_for_each(|(user, last)| user.precede(*last, follower))
    }

    /// Lets a checker know that this thread relies on the uses being over.
    pub fn acquire(&self) {
        self.iter().for_each(|(user, _)| user.acquire());
    }
}

#[inline]
fn is(stream: Option<&Arc<Timeline>>, user: &Arc<Timeline>) -> bool {
    stream.is_some_and(|stream| Arc::ptr_eq(stream, user))
}

/// The [`Uses`] of a resource that threads share. Most meet one stream at a time, whose notes take no lock.
#[derive(Default)]
pub(crate) struct UseLog {
    /// Null, or a share of an `Arc`, which is read out or replaced only under the lock of `others`.
    first: AtomicPtr<Timeline>,
    /// Written only under the lock of `first`.
    first_last: AtomicU64,
    others: Mutex<Vec<Use>>,
}

impl UseLog {
    #[inline]
    pub fn new(first: Option<Use>) -> Self {
        let (first, last) = first.map_or((ptr::null(), 0), |(user, last)| (Arc::into_raw(user), last));
        Self { first: first.cast_mut().into(), first_last: last.into(), others: Mutex::default() }
    }

    /// The caller holds the lock of `timeline`.
    #[inline]
    pub fn note(&self, timeline: &Arc<Timeline>, number: u64, is_pinned: bool) {
        if ptr::eq(self.first.load(Ordering::Relaxed), Arc::as_ptr(timeline)) {
            self.first_last.store(number, Ordering::Release);
        } else {
            self.note_slowly(timeline, number, is_pinned);
        }
    }

    #[inline(never)]
    fn note_slowly(&self, timeline: &Arc<Timeline>, number: u64, is_pinned: bool) {
        let mut others = self.others.lock();
        // The host's next access to pinned memory reports the failures of finished work, and tells a checker of it.
        let still_counts = |user: &Timeline| {
            is_pinned && (user.platform.inspector().is_some() || user.error_states.has_failure())
        };
        let known = others.iter().position(|(user, _)| Arc::ptr_eq(user, timeline));
        // SAFETY: the share stays in `first` or `others` while that is locked.
        let first = unsafe { self.first.load(Ordering::Relaxed).as_ref() };
        // A stream that has finished with the resource gives up its place. Its lock keeps it out of `note` meanwhile.
        let is_finished = |first: &&Timeline| first.is_known_done(self.first_last.load(Ordering::Relaxed));
        let finished = first.filter(is_finished).and_then(|first| first.state.try_lock());
        let takes_place = first.is_none() || finished.is_some();
        match known {
            Some(index) if takes_place => drop(others.swap_remove(index)),
            Some(index) => return others[index].1 = number,
            None => others.retain(|(user, last)| !user.is_known_done(*last) || still_counts(user)),
        }
        if !takes_place {
            return others.push((timeline.clone(), number));
        }
        let earlier = self.first.swap(Arc::into_raw(timeline.clone()).cast_mut(), Ordering::Relaxed);
        let last = self.first_last.swap(number, Ordering::Relaxed);
        // SAFETY: this was the share that `first` held.
        others
            .extend(NonNull::new(earlier).map(|earlier| (unsafe { Arc::from_raw(earlier.as_ptr()) }, last)));
    }

    pub fn snapshot(&self) -> Uses {
        let others = self.others.lock();
        let first = NonNull::new(self.first.load(Ordering::Relaxed)).map(|first| {
            // SAFETY: `self` holds a share, and this makes one more.
            let first = ManuallyDrop::new(unsafe { Arc::from_raw(first.as_ptr()) });
            (Arc::clone(&first), self.first_last.load(Ordering::Acquire))
        });
        Uses { first, others: others.clone() }
    }

    #[inline]
    pub fn take(&mut self) -> Uses {
        let (first, last) = (NonNull::new(mem::take(self.first.get_mut())), *self.first_last.get_mut());
        // SAFETY: this was the share that `self` held.
        let first = first.map(|first| (unsafe { Arc::from_raw(first.as_ptr()) }, last));
        Uses { first, others: mem::take(self.others.get_mut()) }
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
