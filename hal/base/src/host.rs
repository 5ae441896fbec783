//! The clock, the threads and the blocking that the safe layer runs on.

use std::fmt;
use std::thread;
use std::time::Duration;

use crate::clock::{self, Polling};
use crate::error::{Error, ErrorKind, Result};
use crate::exit::{stop_if_exiting, stoppable};

/// What a thread is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// It runs the user's code for this rank.
    Rank(usize),
    /// It is one of the library's own, with this name, and works for whoever started it.
    Service(&'static str),
}

/// Why a thread blocks, which tells a simulator what its deadline means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WaitKind {
    /// It needs the condition. Reaching the deadline is a failure, and a sign of a deadlock.
    Needed,
    /// It has nothing to do. The deadline, if any, is a timer.
    Idle,
}

/// One call of [`Host::wait`].
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Wait<'a> {
    /// What is awaited, to follow the words "waits for".
    pub what: &'a (dyn fmt::Display + Sync),
    /// Why.
    pub kind: WaitKind,
    /// When to give up, on [`Host::now`]'s clock.
    pub deadline: Option<Duration>,
    /// How long to poll before the first sleep.
    pub spin: Duration,
    /// The longest sleep between two polls.
    pub nap: Duration,
}

impl<'a> Wait<'a> {
    /// A wait for something that the caller needs by `deadline`.
    pub fn needed(what: &'a (dyn fmt::Display + Sync), deadline: Duration) -> Self {
        let (spin, nap) = (Duration::from_millis(2), Duration::from_micros(500));
        Self { what, kind: WaitKind::Needed, deadline: Some(deadline), spin, nap }
    }

    /// A wait for work, which looks at least every `nap`.
    pub fn idle(what: &'a (dyn fmt::Display + Sync), nap: Duration) -> Self {
        Self { what, kind: WaitKind::Idle, deadline: None, spin: Duration::ZERO, nap }
    }

    /// Sets the deadline.
    #[must_use]
    pub fn until(mut self, deadline: Duration) -> Self {
        self.deadline = Some(deadline);
        self
    }

    /// Sets how long to poll before the first sleep.
    #[must_use]
    pub fn spinning(mut self, spin: Duration) -> Self {
        self.spin = spin;
        self
    }
}

/// Time, threads and blocking.
///
/// A simulator may run one thread at a time. It switches threads only inside [`wait`](Self::wait) and
/// `Inspector::enter`, and no lock is held across either.
pub trait Host: Send + Sync {
    /// The time since some fixed moment. It never goes back.
    fn now(&self) -> Duration;

    /// Starts a thread. Nobody joins it, and the caller keeps its turn.
    fn spawn(&self, role: Role, body: Box<dyn FnOnce() + Send>) -> Result<()>;

    /// Blocks until `ready` returns `true`, or returns `false` at the deadline.
    ///
    /// `ready` is called at least once, and again whenever its answer may have changed, possibly on another
    /// thread. It may call the backend. It does not block, and it does not depend on the clock.
    fn wait(&self, wait: Wait<'_>, ready: &mut (dyn FnMut() -> bool + Send)) -> bool;

    /// Whether the calling thread runs alone, so that all others stop while it blocks outside
    /// [`wait`](Self::wait). A future then waits there, as its executor would block for good.
    fn takes_turns(&self) -> bool {
        false
    }

    /// Whether a simulator is unwinding the calling thread to stand for its process's death.
    fn is_killed(&self) -> bool {
        false
    }
}

/// What the library's threads keep in order to reach their [`Host`].
pub trait HasHost: Clone + Send + Sync + 'static {
    /// The answer never changes.
    fn host(&self) -> &dyn Host;
}

/// The operating system's threads and its clock, less the time for which the process was stopped during a wait.
#[derive(Clone, Copy, Debug, Default)]
pub struct SystemHost;

impl Host for SystemHost {
    fn now(&self) -> Duration {
        clock::now()
    }

    fn spawn(&self, role: Role, body: Box<dyn FnOnce() + Send>) -> Result<()> {
        let (name, body) = match role {
            Role::Rank(rank) => (format!("rank {rank}"), body),
            Role::Service(name) => (format!("symgpu {name}"), stoppable(body)),
        };
        match thread::Builder::new().name(name.clone()).spawn(body) {
            Ok(_) => Ok(()),
            Err(error) => {
                Err(Error::new(ErrorKind::System, format!("cannot start thread '{name}': {error}")))
            }
        }
    }

    fn wait(&self, wait: Wait<'_>, ready: &mut (dyn FnMut() -> bool + Send)) -> bool {
        let mut ready = || {
            stop_if_exiting();
            ready()
        };
        if ready() {
            return true;
        }
        let (_polling, start) = (Polling::begin(), self.now());
        loop {
            let now = self.now();
            let waited = now - start;
            if waited >= wait.spin {
                // Sleeping for a share of the time so far bounds the delay that polling adds.
                let left = wait.deadline.map_or(wait.nap, |deadline| deadline.saturating_sub(now));
                thread::sleep((waited / 16).min(wait.nap).min(left).min(Polling::LONGEST_SLEEP));
            } else if waited > Duration::from_micros(20) {
                thread::yield_now();
            } else {
                std::hint::spin_loop();
            }
            if ready() {
                return true;
            }
            if wait.deadline.is_some_and(|deadline| now >= deadline) {
                return false;
            }
        }
    }
}

impl fmt::Debug for Wait<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wait")
            .field("what", &self.what.to_string())
            .field("deadline", &self.deadline)
            .finish_non_exhaustive()
    }
}
