//! Chores that wait for a condition, and the thread that runs them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::Platform;
use crate::device::exit::stop_if_exiting;
use crate::raw::{Role, Wait};

/// How long the thread stays after its last chore, so that a steady trickle does not restart it each time.
const LINGER: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_millis(1);

pub(crate) trait Chore: Send + Sized + 'static {
    /// Whether it can run now. This does not block.
    fn is_due(&self, platform: &Platform) -> bool;

    /// Runs it, or gives it back if it is no longer due.
    fn run(self, platform: &Platform) -> Option<Self>;
}

/// A list of chores. Its thread exists only while there are some.
pub(crate) struct Backlog<C> {
    name: &'static str,
    state: Mutex<State<C>>,
}

struct State<C> {
    chores: Vec<C>,
    /// Threads that have taken chores out and are running them.
    runners: usize,
    has_thread: bool,
}

impl<C: Chore> Backlog<C> {
    pub fn new(name: &'static str) -> Arc<Self> {
        Arc::new(Self {
            name,
            state: Mutex::new(State { chores: Vec::new(), runners: 0, has_thread: false }),
        })
    }

    pub fn push(self: &Arc<Self>, platform: &Platform, chore: C) {
        let mut state = self.state.lock();
        state.chores.push(chore);
        if std::mem::replace(&mut state.has_thread, true) {
            return;
        }
        drop(state);
        let (backlog, served) = (self.clone(), platform.clone());
        let body = Box::new(move || backlog.serve(&served));
        if let Err(error) = platform.host().spawn(Role::Service(self.name), body) {
            // The chores stay, and the next push tries again.
            tracing::warn!(%error, "clean-up is put off");
            self.state.lock().has_thread = false;
        }
    }

    /// Runs, on this thread, the chores that are due.
    pub fn run_due(&self, platform: &Platform) {
        let mut state = self.state.lock();
        let due: Vec<C> = state.chores.extract_if(.., |chore| chore.is_due(platform)).collect();
        if due.is_empty() {
            return;
        }
        state.runners += 1;
        drop(state);
        // A chore may drop a user's value, whose panic must not stop the others.
        let run = |chore: C| {
            stop_if_exiting();
            catch_unwind(AssertUnwindSafe(|| chore.run(platform))).ok().flatten()
        };
        let refused: Vec<C> = due.into_iter().filter_map(run).collect();
        let mut state = self.state.lock();
        state.chores.splice(..0, refused);
        state.runners -= 1;
    }

    pub fn is_running(&self) -> bool {
        self.state.lock().runners > 0
    }

    pub fn is_empty(&self) -> bool {
        self.state.lock().is_empty()
    }

    fn serve(&self, platform: &Platform) {
        let host = platform.host();
        loop {
            host.wait(Wait::idle(&"queued work to finish", NAP), &mut || {
                let state = self.state.lock();
                state.is_empty() || state.chores.iter().any(|chore| chore.is_due(platform))
            });
            self.run_due(platform);
            let linger = Wait::idle(&"more to clean up", NAP).until(host.now() + LINGER);
            host.wait(linger, &mut || !self.is_empty());
            let mut state = self.state.lock();
            if state.is_empty() {
                state.has_thread = false;
                return;
            }
        }
    }
}

impl<C> State<C> {
    fn is_empty(&self) -> bool {
        self.chores.is_empty() && self.runners == 0
    }
}
