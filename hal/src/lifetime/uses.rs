//! The queued work that uses one resource.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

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
    first: OnceLock<Arc<Timeline>>,
    /// Written only under the lock of `first`.
    first_last: AtomicU64,
    others: Mutex<Uses>,
}

impl UseLog {
    #[inline]
    pub fn new(mut uses: Uses) -> Self {
        match uses.0.pop() {
            None => Self::default(),
            Some((user, last)) => Self { first: user.into(), first_last: last.into(), others: uses.into() },
        }
    }

    /// The caller holds the lock of `timeline`.
    #[inline]
    pub fn note(&self, timeline: &Arc<Timeline>, number: u64) {
        if Arc::ptr_eq(self.first.get_or_init(|| timeline.clone()), timeline) {
            self.first_last.store(number, Ordering::Release);
        } else {
            self.others.lock().note(timeline, number);
        }
    }

    pub fn snapshot(&self) -> Uses {
        let mut uses = self.others.lock().clone();
        uses.0.extend(self.first.get().map(|user| (user.clone(), self.first_last.load(Ordering::Acquire))));
        uses
    }

    #[inline]
    pub fn take(&mut self) -> Uses {
        let mut uses = std::mem::take(self.others.get_mut());
        if let Some(user) = self.first.take() {
            uses.0.push((user, *self.first_last.get_mut()));
        }
        uses
    }
}
