//! A delay before `hipIpcCloseMemHandle`.
//!
//! HIP releases the memory of finished work on a thread of its own, a moment after an event shows it done.
//! If an import is closed in that moment, HIP 6 keeps a freed object under its address, and crashes when the address
//! is next used. No call waits for that thread once the work's stream is destroyed, so a close gives it time.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

const GRACE: Duration = Duration::from_millis(20);

pub(crate) struct IpcCloseDelay {
    start: Instant,
    /// When work was last seen to be done, in microseconds from `start`.
    latest: AtomicU64,
}

impl IpcCloseDelay {
    pub(crate) fn new() -> Self {
        Self { start: Instant::now(), latest: AtomicU64::new(0) }
    }

    pub(crate) fn note_work_done(&self) {
        self.latest.fetch_max(self.start.elapsed().as_micros() as u64, Ordering::Relaxed);
    }

    /// Waits until all work that is known to be done has been done for the grace period.
    pub(crate) fn wait(&self) {
        let latest = Duration::from_micros(self.latest.load(Ordering::Relaxed));
        std::thread::sleep((latest + GRACE).saturating_sub(self.start.elapsed()));
    }
}
