//! The queued work that uses one resource.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Timeline;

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

    /// Lets a checker know that this thread relies on the uses being over.
    pub fn acquire(&self) {
        self.0.iter().for_each(|(user, _)| user.acquire());
    }
}

#[inline]
fn is(stream: Option<&Arc<Timeline>>, user: &Arc<Timeline>) -> bool {
    stream.is_some_and(|stream| Arc::ptr_eq(stream, user))
}
