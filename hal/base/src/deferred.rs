//! A queue of deferred calls, and the thread that runs each when it is due.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use crate::exit::stop_if_exiting;
use crate::host::{HasHost, Role, Wait};
use crate::lock::{DEFERRED, RankedMutex};

/// How long the thread stays after its last call, so that a steady trickle does not restart it each time.
const LINGER: Duration = Duration::from_millis(20);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// A call that has to wait for a condition.
pub trait Deferred: Send + Sized + 'static {
    /// What it is polled and run with.
    type Context: HasHost;

    /// Its group, and its place there. The calls of a group become due in that order, so only the first is polled.
    fn position(&self) -> (usize, u64);

    /// Whether it can run now. This does not block.
    fn is_due(&self, context: &Self::Context) -> bool;

    /// Runs it, or gives it back if it has to wait again.
    fn run(self, context: &Self::Context) -> Option<Self>;
}

/// Its thread exists only while it holds calls.
#[allow(missing_debug_implementations)]
pub struct DeferredQueue<C> {
    name: &'static str,
    state: RankedMutex<State<C>, DEFERRED>,
}

struct State<C> {
    /// Within a group, by place and then by arrival.
    groups: BTreeMap<usize, BTreeMap<(u64, u64), C>>,
    arrivals: u64,
    /// Threads that have taken calls out and are running them.
    runners: usize,
    has_thread: bool,
}

impl<C: Deferred> State<C> {
    fn insert(&mut self, call: C) {
        let (group, place) = call.position();
        self.arrivals += 1;
        self.groups.entry(group).or_default().insert((place, self.arrivals), call);
    }

    fn has_due(&self, context: &C::Context) -> bool {
        self.groups.values().filter_map(BTreeMap::first_key_value).any(|(_, call)| call.is_due(context))
    }

    fn take_due(&mut self, context: &C::Context) -> Vec<C> {
        let mut due = Vec::new();
        self.groups.retain(|_, group| {
            while let Some(first) = group.first_entry().filter(|first| first.get().is_due(context)) {
                due.push(first.remove());
            }
            !group.is_empty()
        });
        due
    }

    fn is_empty(&self) -> bool {
        self.groups.is_empty() && self.runners == 0
    }
}

impl<C: Deferred> DeferredQueue<C> {
    /// An empty queue, whose thread has this name.
    pub fn new(name: &'static str) -> Self {
        let state = State { groups: BTreeMap::new(), arrivals: 0, runners: 0, has_thread: false };
        Self { name, state: RankedMutex::new(state) }
    }

    /// Adds a call, and starts the thread if there is none.
    pub fn push(self: Arc<Self>, context: &C::Context, call: C) {
        let mut state = self.state.lock();
        state.insert(call);
        if std::mem::replace(&mut state.has_thread, true) {
            return;
        }
        drop(state);
        let (queue, served) = (self.clone(), context.clone());
        if let Err(error) =
            context.host().spawn(Role::Service(self.name), Box::new(move || queue.serve(&served)))
        {
            // The calls stay, and the next push tries again.
            tracing::warn!(%error, "clean-up is put off");
            self.state.lock().has_thread = false;
        }
    }

    /// Runs, on this thread, the calls that are due.
    pub fn run_due(&self, context: &C::Context) {
        let mut state = self.state.lock();
        let due = state.take_due(context);
        if due.is_empty() {
            return;
        }
        state.runners += 1;
        drop(state);
        // A call may drop a user's value, whose panic must not stop the others.
        let run = |call: C| {
            stop_if_exiting();
            catch_unwind(AssertUnwindSafe(|| call.run(context))).ok().flatten()
        };
        let waiting: Vec<C> = due.into_iter().filter_map(run).collect();
        let mut state = self.state.lock();
        waiting.into_iter().for_each(|call| state.insert(call));
        state.runners -= 1;
    }

    /// Whether a thread is running calls now.
    pub fn is_running(&self) -> bool {
        self.state.lock().runners > 0
    }

    /// Whether all that it holds has to wait.
    pub fn is_idle(&self, context: &C::Context) -> bool {
        let state = self.state.lock();
        state.runners == 0 && !state.has_due(context)
    }

    /// Whether all calls have run.
    pub fn is_empty(&self) -> bool {
        self.state.lock().is_empty()
    }

    fn serve(&self, context: &C::Context) {
        let host = context.host();
        loop {
            host.wait(Wait::idle(&"queued work to finish", POLL_INTERVAL), &mut || {
                let state = self.state.lock();
                state.is_empty() || state.has_due(context)
            });
            self.run_due(context);
            let linger = Wait::idle(&"more to clean up", POLL_INTERVAL).until(host.now() + LINGER);
            host.wait(linger, &mut || !self.is_empty());
            let mut state = self.state.lock();
            if state.is_empty() {
                state.has_thread = false;
                return;
            }
        }
    }
}
