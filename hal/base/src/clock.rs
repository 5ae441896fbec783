//! A monotonic clock that leaves out the time for which the process was stopped.
//!
//! Ctrl-Z, a scheduler's suspend and a debugger stop a process while the system's clock goes on, so every deadline
//! would have passed when it continues. A library cannot take `SIGCONT` for itself. But a thread that polls reads this
//! clock every few milliseconds, so a long gap between two readings during a poll can only be such a stop.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A longer gap between two readings is a stop, if a thread was polling.
const LONGEST_GAP: Duration = Duration::from_millis(250);
/// How stale `Clock::last_reading` may be. Most readings then write nothing.
const RESOLUTION: Duration = Duration::from_millis(10);

static CLOCK: Clock = Clock::new();

/// Times are in nanoseconds of the system's clock.
struct Clock {
    pollers: AtomicUsize,
    last_reading: AtomicU64,
    stopped: AtomicU64,
    updating: Mutex<()>,
}

impl Clock {
    const fn new() -> Self {
        let (last_reading, stopped) = (AtomicU64::new(0), AtomicU64::new(0));
        Self { pollers: AtomicUsize::new(0), last_reading, stopped, updating: Mutex::new(()) }
    }

    fn read(&self, system: impl Fn() -> Duration) -> Duration {
        let load = |word: &AtomicU64| Duration::from_nanos(word.load(Ordering::Acquire));
        // The system's clock is read last, so a stop between these loads shows as a gap.
        let (last, stopped, now) = (load(&self.last_reading), load(&self.stopped), system());
        if now.saturating_sub(last) <= RESOLUTION {
            return now - stopped;
        }
        let _updating = self.updating.lock();
        let now = system();
        let gap = now.saturating_sub(load(&self.last_reading));
        if gap > LONGEST_GAP && self.pollers.load(Ordering::Acquire) > 0 {
            // Readings of up to `RESOLUTION` later have been given out, and the clock must not go back.
            self.stopped.fetch_add((gap - RESOLUTION).as_nanos() as u64, Ordering::Release);
        }
        self.last_reading.store(now.as_nanos() as u64, Ordering::Release);
        now - load(&self.stopped)
    }
}

pub(crate) fn now() -> Duration {
    static START: OnceLock<Instant> = OnceLock::new();
    CLOCK.read(|| START.get_or_init(Instant::now).elapsed())
}

/// Marks a polling loop, for a [`Host`](crate::host::Host) that has a loop of its own on the real clock.
///
/// While it lives, the thread calls [`SystemHost::now`](crate::host::Host::now) between sleeps of at most
/// [`LONGEST_SLEEP`](Self::LONGEST_SLEEP). That clock then leaves out the time for which the process is stopped.
#[derive(Debug)]
#[must_use]
pub struct Polling(());

impl Polling {
    /// The longest sleep between two readings of the clock.
    pub const LONGEST_SLEEP: Duration = Duration::from_millis(50);

    /// Marks the start of the loop.
    pub fn begin() -> Self {
        // The time before the loop is no stop, however long ago the last reading was.
        now();
        CLOCK.pollers.fetch_add(1, Ordering::AcqRel);
        Self(())
    }
}

impl Drop for Polling {
    fn drop(&mut self) {
        // A stop that is just over must be seen while this thread still counts.
        now();
        CLOCK.pollers.fetch_sub(1, Ordering::AcqRel);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_gap_during_a_poll_is_left_out() {
        let clock = Clock::new();
        let at = |milliseconds| clock.read(|| Duration::from_millis(milliseconds)).as_millis();
        assert_eq!(at(5000), 5000);
        clock.pollers.store(1, Ordering::Release);
        assert_eq!([at(5100), at(5109), at(9100), at(9105), at(9200)], [5100, 5109, 5110, 5115, 5210]);
        clock.pollers.store(0, Ordering::Release);
        assert_eq!(at(10_200), 6210);
    }
}
