//! Work that must not overlap, whichever streams it is on.

use std::sync::Arc;

use symgpu_base::lock::{RankedMutex, SERIAL};

use crate::timeline::Timeline;

/// Orders all work that [names it](crate::extend::Usage::serialize), graph launches included, as it was queued.
///
/// It is for state that a library hides from its users, such as a communicator's scratch memory, which they
/// cannot know to protect with an event. It costs nothing while the work stays on one stream.
#[derive(Clone, Default, derive_more::Debug)]
#[debug("Serial {{ .. }}")]
pub struct Serial(pub(crate) Arc<RankedMutex<Option<LastWork>, SERIAL>>);

type LastWork = (Arc<Timeline>, u64);

impl Serial {
    /// One that no work has named yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether all work that named it is done, leaving out other libraries' graphs.
    pub fn is_idle(&self) -> bool {
        self.0.lock().as_ref().is_none_or(|(timeline, number)| timeline.is_done_after_call(*number))
    }

    /// Its identity, and the order in which several are locked.
    pub(crate) fn key(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}
