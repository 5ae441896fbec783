//! Keeping a thread out of the driver while its stream is full.
//!
//! A call that blocks on a full stream holds a lock of the driver that other threads need, even to create an event. If
//! the stream waits for one of those threads, that is a deadlock. So the caller waits here, with a deadline.

use std::sync::atomic::Ordering;

use symgpu_base::error::Result;

use crate::timeline::{MARK_EVERY, Timeline, TimelineState, time_allowed};

/// So many pieces of work can always be queued behind one that waits. With `MARK_EVERY` more, they fit a driver's queue.
const QUEUE_DEPTH: u64 = 512;

impl Timeline {
    /// Waits while the stream is nearly full and may wait for a peer.
    #[inline]
    pub(crate) fn apply_back_pressure(&self) -> Result<()> {
        let number = self.blocked_until.load(Ordering::Relaxed);
        if self.is_known_done(number) { Ok(()) } else { self.wait_for_queue(number) }
    }

    #[cold]
    fn wait_for_queue(&self, number: u64) -> Result<()> {
        // A simulator's queues have no end, and it must not switch threads under the caller's locks.
        if self.may_be_waiting() && !self.is_capturing() && self.platform.inspector().is_none() {
            let what =
                format!("a full stream, on which {QUEUE_DEPTH} pieces of work stand behind one that waits");
            let timeout = time_allowed(self.timeout, &self.error_states.all());
            self.platform.wait_for(&what, timeout, || Ok(self.is_done(number).then_some(())))?;
        }
        self.blocked_until.store(0, Ordering::Relaxed);
        Ok(())
    }

    /// Runs `enqueue` for the latest work, and now and then looks how full the stream is.
    #[inline]
    pub(crate) fn enqueue_latest<R>(
        &self,
        state: &mut TimelineState,
        enqueue: impl FnOnce(&mut TimelineState) -> R,
    ) -> R {
        if state.submitted.is_multiple_of(MARK_EVERY) {
            self.error_states.forget_finished(self.completed.load(Ordering::Acquire));
            let marked = state.submitted - MARK_EVERY;
            if matches!(self.poll(state, marked), Ok(false)) {
                state.full_until = state.full_until.max(marked);
                self.blocked_until.store(state.submitted.saturating_sub(QUEUE_DEPTH), Ordering::Relaxed);
            }
        }
        self.with_submit_lock(state, enqueue)
    }

    /// A stream that may be full takes no submit lock: its call could block, and it has its hardware queue already.
    #[inline]
    pub(crate) fn with_submit_lock<R>(
        &self,
        state: &mut TimelineState,
        call: impl FnOnce(&mut TimelineState) -> R,
    ) -> R {
        let guard = self.is_known_done(state.full_until).then(|| self.activity.lock_submission()).flatten();
        state.is_submitting = true;
        let result = call(state);
        state.is_submitting = false;
        if guard.is_some_and(|guard| guard.was_taken_over()) {
            state.full_until = state.submitted;
        }
        result
    }
}
