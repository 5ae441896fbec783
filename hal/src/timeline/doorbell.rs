//! Letting a thread that serves kernels sleep while none of them is queued.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::timeline::{Timeline, UseLog};

/// Rung by each piece of work that names it in its usage. Sleeping on it blocks outside
/// [`Host::wait`](crate::raw::Host::wait), so a simulator's threads have none.
#[derive(Default)]
#[allow(missing_debug_implementations)]
pub struct Doorbell {
    callers: UseLog,
    /// Such work is in another library's graph, whose launches we do not see.
    has_unseen_callers: AtomicBool,
    rung: Mutex<bool>,
    sleeper: Condvar,
}

impl Doorbell {
    /// The caller holds the lock of `timeline`, and marks the work once it is queued.
    pub(crate) fn announce(&self, timeline: &Arc<Timeline>, number: u64) {
        self.callers.note(timeline, number, false);
        self.ring();
    }

    pub(crate) fn announce_unseen(&self) {
        self.has_unseen_callers.store(true, Ordering::Relaxed);
        self.ring();
    }

    /// Wakes the thread.
    pub fn ring(&self) {
        *self.rung.lock() = true;
        self.sleeper.notify_one();
    }

    /// Forgets the rings so far.
    pub fn reset(&self) {
        *self.rung.lock() = false;
    }

    /// Whether work that rang may still be queued or running.
    pub fn has_callers(&self) -> bool {
        self.has_unseen_callers.load(Ordering::Relaxed) || !self.callers.snapshot().are_over()
    }

    /// Sleeps for at most `time`, and says whether it has rung since the last reset.
    pub fn sleep(&self, time: Duration) -> bool {
        let mut rung = self.rung.lock();
        self.sleeper.wait_while_for(&mut rung, |rung| !*rung, time);
        *rung
    }
}
