//! Letting one thread at a time hand work to a card.
//!
//! A driver may pick a stream's hardware queue anew whenever work is queued, and give two threads that ask at the
//! same moment the same one. A rank's work then lies behind a peer's that waits for it, until the deadline.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::raw::{Host, SystemHost, Wait};

/// A thread that stays inside for longer is taken to be blocked, perhaps by the work of those who wait.
const PATIENCE: Duration = Duration::from_millis(200);

/// A lock that can be taken from its holder. Its count is odd while it is held, and differs for each holder.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Turnstile(AtomicU64);

#[must_use]
pub(crate) struct Turn<'a> {
    turnstile: &'a Turnstile,
    count: u64,
}

impl Turnstile {
    #[inline]
    pub fn enter(&self) -> Turn<'_> {
        let seen = self.count();
        self.take(seen & !1).unwrap_or_else(|| self.enter_after_waiting())
    }

    #[cold]
    fn enter_after_waiting(&self) -> Turn<'_> {
        loop {
            let seen = self.count();
            if seen % 2 == 1 {
                // The real clock, as no simulator switches threads inside a turn.
                let wait = Wait::needed(&"another thread's call to the driver", SystemHost.now() + PATIENCE);
                SystemHost.wait(wait, &mut || self.count() != seen);
            }
            if let Some(turn) = self.take(seen) {
                return turn;
            }
        }
    }

    #[inline]
    fn count(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    #[inline]
    fn take(&self, seen: u64) -> Option<Turn<'_>> {
        let count = (seen + 1) | 1;
        self.replace(seen, count).then(|| Turn { turnstile: self, count })
    }

    #[inline]
    fn replace(&self, old: u64, new: u64) -> bool {
        self.0.compare_exchange(old, new, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }
}

impl Turn<'_> {
    /// Whether another thread has given up waiting for this one.
    #[inline]
    pub fn was_overtaken(&self) -> bool {
        self.turnstile.count() != self.count
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        self.turnstile.replace(self.count, self.count + 1);
    }
}
