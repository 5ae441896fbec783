//! Making sure that a process hears of its team's failure.
//!
//! A program that replays our collectives in another library's graph may make no call of ours afterwards, and would
//! go on with the wrong data in silence.

use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use symgpu_hal::internal::PlatformInternals;
use symgpu_hal::{Error, Platform};

/// Whether some call of this process has returned the failure. If none has by the drop, the failure is printed.
pub(crate) struct FailureReport {
    platform: Platform,
    is_reported: AtomicBool,
    failure: OnceLock<Error>,
}

impl FailureReport {
    pub fn new(platform: &Platform) -> Self {
        Self { platform: platform.clone(), is_reported: AtomicBool::new(false), failure: OnceLock::new() }
    }

    pub fn mark_reported(&self) {
        self.is_reported.store(true, Ordering::Relaxed);
    }

    /// Keeps the failure for the drop, as another rank of this process may still report it.
    pub fn defer(&self, failure: Error) {
        self.failure.get_or_init(|| failure);
    }

    pub fn print_deferred(&self) {
        self.failure.get().into_iter().for_each(|failure| self.print_once(failure));
    }

    /// Prints `failure`, unless a call has returned it or it has been printed.
    pub fn print_once(&self, failure: &Error) {
        if self.is_reported.swap(true, Ordering::Relaxed) {
            return;
        }
        self.platform.inspect(|inspector| inspector.unreported_failure(failure));
        // A simulator puts it in its own report.
        if !self.platform.host().takes_turns() {
            let line =
                format!("symgpu: a team has failed, so the results of its work are invalid: {failure}\n");
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }
}

impl Drop for FailureReport {
    fn drop(&mut self) {
        self.print_deferred();
    }
}
