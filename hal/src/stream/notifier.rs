//! One thread that watches any number of events.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use symgpu_base::error::Result;

use crate::platform::Platform;
use crate::raw::{RawStream, Role, Wait};
use crate::stream::event::Event;

const POLL_INTERVAL: Duration = Duration::from_micros(250);
const SPIN: Duration = Duration::from_micros(100);
/// How long the thread stays after its last event, so that a steady trickle does not restart it each time.
const LINGER: Duration = Duration::from_millis(20);

/// Names an entry. The entries of one stream sort together, in the order in which they are reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket {
    stream: (RawStream, usize),
    number: u64,
    serial: u64,
}

struct Entry {
    event: Event,
    deadline: Option<Duration>,
    action: Box<dyn FnOnce(&Event) + Send>,
}

/// A platform's two notifiers, so that a slow callback delays no future.
pub(crate) struct Notifiers {
    pub wakers: Arc<Notifier>,
    pub callbacks: Arc<Notifier>,
}

impl Platform {
    /// Waits until all that has been dropped is back with the driver or in a cache, as a leak check needs.
    #[track_caller]
    pub fn settle(&self, timeout: Duration) -> Result<()> {
        self.call("Platform::settle", || {
            self.wait_for(&"dropped resources to be released", timeout, || {
                Ok((self.notifiers().callbacks.is_idle() && self.has_released_all()).then_some(()))
            })
        })
    }

    pub(crate) fn notifiers(&self) -> Arc<Notifiers> {
        self.extension(|| Notifiers { wakers: Notifier::new("waker"), callbacks: Notifier::new("callbacks") })
    }
}

/// Runs actions when their events are over. Its thread exists only while there are some.
pub(crate) struct Notifier {
    name: &'static str,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    entries: BTreeMap<Ticket, Entry>,
    deadlines: BTreeSet<(Duration, Ticket)>,
    issued: u64,
    has_thread: bool,
    is_acting: bool,
}

impl State {
    fn remove(&mut self, ticket: Ticket) -> Option<Entry> {
        let entry = self.entries.remove(&ticket)?;
        if let Some(deadline) = entry.deadline {
            self.deadlines.remove(&(deadline, ticket));
        }
        Some(entry)
    }

    fn next_deadline(&self) -> Option<Duration> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    /// The first entry of each stream, if its event is over.
    fn over(&self) -> impl Iterator<Item = Ticket> {
        let next_stream = |&(&ticket, _): &(&Ticket, &Entry)| {
            let last = Ticket { number: u64::MAX, serial: u64::MAX, ..ticket };
            self.entries.range((Excluded(last), Unbounded)).next()
        };
        let firsts = std::iter::successors(self.entries.first_key_value(), next_stream);
        firsts.filter(|(_, entry)| entry.event.is_over()).map(|(&ticket, _)| ticket)
    }
}

impl Notifier {
    pub fn new(name: &'static str) -> Arc<Self> {
        Arc::new(Self { name, state: Mutex::default() })
    }

    /// Runs `action` once `event` is reached or its device has failed, or at the deadline.
    pub(crate) fn watch(
        self: &Arc<Self>,
        event: &Event,
        deadline: Option<Duration>,
        action: impl FnOnce(&Event) + Send + 'static,
    ) -> Result<Ticket> {
        let (timeline, number) = event.position()?;
        let mut state = self.state.lock();
        if !state.has_thread {
            let (notifier, platform) = (self.clone(), timeline.platform.clone());
            let body = Box::new(move || notifier.serve(&platform));
            timeline.platform.host().spawn(Role::Service(self.name), body)?;
            state.has_thread = true;
        }
        state.issued += 1;
        let ticket =
            Ticket { stream: (timeline.raw, Arc::as_ptr(timeline).addr()), number, serial: state.issued };
        state.entries.insert(ticket, Entry { event: event.clone(), deadline, action: Box::new(action) });
        state.deadlines.extend(deadline.map(|deadline| (deadline, ticket)));
        Ok(ticket)
    }

    pub(crate) fn cancel(&self, ticket: Ticket) {
        // Bound, so that it drops outside the lock.
        let _entry = self.state.lock().remove(ticket);
    }

    pub fn is_idle(&self) -> bool {
        let state = self.state.lock();
        state.entries.is_empty() && !state.is_acting
    }

    fn serve(&self, platform: &Platform) {
        let (host, wait) =
            (platform.host(), Wait::idle(&"events to be reached", POLL_INTERVAL).spinning(SPIN));
        loop {
            host.wait(wait.until(host.now() + LINGER), &mut || !self.is_idle());
            let mut state = self.state.lock();
            if state.entries.is_empty() {
                state.has_thread = false;
                return;
            }
            let deadline = state.next_deadline();
            drop(state);
            host.wait(deadline.map_or(wait, |deadline| wait.until(deadline)), &mut || {
                let state = self.state.lock();
                state.entries.is_empty() || state.next_deadline() != deadline || state.over().next().is_some()
            });
            self.act(host.now());
        }
    }

    fn act(&self, now: Duration) {
        let mut state = self.state.lock();
        let late = state.deadlines.iter().take_while(|&&(deadline, _)| deadline <= now);
        let due: Vec<_> = state.over().chain(late.map(|&(_, ticket)| ticket)).collect();
        let due: Vec<_> = due.into_iter().filter_map(|ticket| state.remove(ticket)).collect();
        state.is_acting = true;
        drop(state);
        for Entry { event, action, .. } in due {
            // A waker's panic must not stop the others.
            let _ = catch_unwind(AssertUnwindSafe(|| action(&event)));
        }
        self.state.lock().is_acting = false;
    }
}
