//! One thread at a time queues a call of a communicator.

use std::sync::atomic::{AtomicBool, Ordering};

use symgpu_hal::{Error, Result};
use symgpu_team::Team;

/// Not a mutex: the mock may switch threads while it is held, so a thread must wait for it through the platform.
#[derive(Default)]
pub struct CallLock(AtomicBool);

pub struct CallGuard<'a>(&'a AtomicBool);

impl CallLock {
    pub fn take(&self, team: &Team) -> Result<CallGuard<'_>> {
        let attempt = || (!self.0.swap(true, Ordering::Acquire)).then(|| CallGuard(&self.0));
        let what = "another thread to finish a call of this communicator";
        attempt().map_or_else(|| team.platform().wait_for(&what, team.timeout(), || Ok(attempt())), Ok)
    }
}

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Release);
    }
}

/// Fails the team, as a call that stops halfway leaves the ranks out of step.
pub fn abandon(team: &Team, error: &Error) {
    team.abort(format_args!("it could queue only part of a collective: {error}"));
}
