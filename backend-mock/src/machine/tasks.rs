//! The host threads of a machine under the runner, and the supervisor that watches them.

use std::any::Any;
use std::fmt;
use std::ops::{Index, IndexMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Condvar;
use symgpu_hal::raw::{Role, WaitKind};
use symgpu_hal::{Error, ErrorKind, Result};

use super::{Caller, Locked, Machine, State, ThreadKind};
use crate::faults::Killed;
use crate::findings::{Culprit, Finding, Waiter};
use crate::race::{Agent, AgentId, AgentKind};
use crate::work::Marker;

pub(crate) type Panic = Box<dyn Any + Send>;

const SUPERVISOR_TICK: Duration = Duration::from_millis(20);
/// A thread that computes outside the HAL, and may be spinning, gets this many times as long as one that sleeps.
const COMPUTING_ALLOWANCE: u32 = 6;
/// Once one thread has blocked outside, how long each of the others gets to do the same.
const WIND_DOWN: Duration = Duration::from_millis(100);

/// What a blocked thread waits for. The pointers are to its stack, which it does not leave meanwhile.
pub(super) struct Waiting {
    pub what: *const (dyn fmt::Display + Sync),
    /// `None` for a thread that polls in a loop of its own.
    pub ready: Option<*mut (dyn FnMut() -> bool + Send)>,
    pub kind: WaitKind,
    pub deadline: Option<u64>,
    /// Whether some thread is evaluating `ready` now.
    pub borrowed: bool,
}

// SAFETY: `what` is `Sync` and `ready` is `Send`.
unsafe impl Send for Waiting {}

pub(super) enum Phase {
    Runnable,
    Running,
    Waiting(Waiting),
    /// It blocked outside the HAL, and the others go on without it.
    Outside,
    Finished,
}

pub(crate) struct Task {
    pub name: String,
    pub rank: Option<usize>,
    pub kind: ThreadKind,
    pub agent: Option<AgentId>,
    pub(super) phase: Phase,
    /// The call that it is in, or made last.
    pub caller: Caller,
    pub(super) speed: u64,
    pub(super) wake: Arc<Condvar>,
    /// How its last wait ended: whether the condition held, or with the condition's panic.
    pub(super) woken: Result<bool, Panic>,
    /// The kernels that a free of this thread still waits for.
    pub held_by: Vec<Arc<Marker>>,
    /// A full stream that it has queued on has space again once this is reached.
    pub(super) full_stream: Option<Arc<Marker>>,
    /// Whether it is a thread of the library that runs the program's callback now.
    pub(super) in_callback: bool,
    pub fruitless_polls: u32,
    /// The event that it last found pending, to say which stream it waits for.
    pub awaited: Option<Arc<Marker>>,
    thread: Option<rustix::thread::Pid>,
}

#[derive(Default)]
pub(crate) struct Tasks {
    all: Vec<Task>,
    /// Those that have not finished.
    pub(super) live: Vec<usize>,
    /// The one that was given its turn last.
    pub(super) current: usize,
    /// Counts turns and calls, as a sign of life.
    pub(super) activity: u64,
    /// When a thread that the runner did not start was last seen.
    pub(super) foreign_seen: Option<Instant>,
    /// How many such threads are in a wait.
    pub(super) foreign_waiters: usize,
    /// Whether there is nothing left to schedule.
    pub(super) over: bool,
    /// The first panic that ended a thread.
    pub panic: Option<Panic>,
}

impl Index<usize> for Tasks {
    type Output = Task;

    fn index(&self, index: usize) -> &Task {
        &self.all[index]
    }
}

impl IndexMut<usize> for Tasks {
    fn index_mut(&mut self, index: usize) -> &mut Task {
        &mut self.all[index]
    }
}

impl Tasks {
    pub fn alive(&self) -> impl Iterator<Item = &Task> {
        self.live.iter().map(|index| &self.all[*index])
    }

    /// The ranks that have had a thread, and have none left.
    pub(super) fn finished_ranks(&self) -> Vec<usize> {
        let rank = |task: &Task| task.rank.filter(|_| task.kind == ThreadKind::Program);
        let mut ranks: Vec<usize> = self.all.iter().filter_map(rank).collect();
        ranks.retain(|&gone| self.alive().all(|task| rank(task) != Some(gone)));
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }
}

impl Task {
    pub(super) fn culprit(&self) -> Culprit {
        let Caller { call, location, .. } = self.caller;
        Culprit {
            rank: self.rank,
            agent: self.name.clone(),
            operation: call.into(),
            ptx_line: None,
            caller: location,
        }
    }

    /// Whether the operating system has the thread asleep, and the processor time that it has had.
    fn inspect(&self) -> (bool, Duration) {
        let Some(thread) = self.thread else { return (false, Duration::ZERO) };
        let Ok(status) = std::fs::read_to_string(format!("/proc/self/task/{}/stat", thread.as_raw_nonzero()))
        else {
            return (true, Duration::ZERO);
        };
        // The fields after the thread's name begin with its state. The two times are in hundredths of a second.
        let fields = status.rsplit_once(") ").map_or("", |(_, fields)| fields);
        let ticks: u64 =
            fields.split(' ').skip(11).take(2).filter_map(|field| field.parse::<u64>().ok()).sum();
        (fields.starts_with('S'), Duration::from_millis(10 * ticks))
    }
}

impl Locked<'_> {
    /// The calling thread starts or ends a callback on a stream. A callback may tell its rank that the work before it
    /// is done, in ways that the mock cannot see, so the rank's threads are ordered after that work from now on.
    pub fn note_callback(&mut self, stream: Option<u64>) {
        let Some(me) = self.caller.task else { return };
        self.tasks[me].in_callback = stream.is_some();
        let Some(stream) = stream.and_then(|id| self.streams.get(id)) else { return };
        let (rank, agent, state) = (stream.rank, stream.executor.agent, &mut **self);
        let done = state.world.snapshot(agent);
        for task in state.tasks.alive().filter(|task| task.kind == ThreadKind::Program && task.rank == rank) {
            state.world.acquire(task.agent, &done);
        }
    }

    /// Lets a thread that the program started by itself act for the task that runs, most likely its parent.
    pub(super) fn adopt(&mut self) {
        self.tasks.foreign_seen = Some(Instant::now());
        if self.caller.task.is_none() && !self.tasks.all.is_empty() {
            let (machine, task) = (self.machine.id, self.tasks.current);
            self.caller = Caller { machine, task: Some(task), rank: self.tasks[task].rank, ..self.caller };
            // A task of another machine stays what it is.
            Caller::update(|caller| {
                if caller.kind == ThreadKind::Foreign {
                    *caller = self.caller;
                }
            });
        }
    }
}

impl Machine {
    /// The identity of a thread that the calling one starts. `None` is the runner's own.
    pub fn identity(&self, role: Option<Role>) -> (Caller, String) {
        let inherited = Caller::of(self.id).rank;
        let (rank, kind, name) = match role {
            None => (None, ThreadKind::Program, "main thread".into()),
            Some(Role::Rank(rank)) => (Some(rank), ThreadKind::Program, "host".into()),
            Some(Role::Service(name)) => (inherited, ThreadKind::Service, format!("{name} thread")),
            Some(_) => (inherited, ThreadKind::Service, "library thread".into()),
        };
        (Caller { machine: self.id, rank, kind, ..Caller::NOBODY }, name)
    }

    /// Adds a thread, which runs when the scheduler says so.
    pub fn spawn_task(self: &Arc<Self>, role: Option<Role>, body: Box<dyn FnOnce() + Send>) -> Result<()> {
        let (mut caller, name) = self.identity(role);
        let title = match role {
            Some(Role::Rank(rank)) => format!("rank {rank}"),
            _ => name.clone(),
        };
        // The thread starts first, since a failure drops `body`, which may call the backend.
        let (machine, (announce, learn)) = (self.clone(), std::sync::mpsc::channel());
        let live = move || {
            learn
                .recv()
                .into_iter()
                .zip([body])
                .for_each(|((caller, index), body)| machine.live(caller, index, body))
        };
        let started = thread::Builder::new().name(title).stack_size(8 << 20).spawn(live);
        started.map_err(|error| Error::new(ErrorKind::System, format!("cannot start a thread: {error}")))?;

        let mut locked = match role {
            Some(_) => self.lock(),
            None => Locked { machine: self, caller: Caller::NOBODY, state: self.state.lock() },
        };
        let (index, creator) = (locked.tasks.all.len(), locked.host_clock());
        caller.task = Some(index);
        let Caller { rank, kind, .. } = caller;
        let agent = locked
            .world
            .add_agent(Agent { kind: AgentKind::Host, rank, device: 0, name: name.clone() }, &creator);
        let speed = locked.world.draw_speed();
        locked.tasks.all.push(Task {
            name,
            rank,
            kind,
            agent,
            phase: if role.is_some() { Phase::Runnable } else { Phase::Running },
            caller,
            speed,
            wake: Arc::default(),
            woken: Ok(true),
            held_by: Vec::new(),
            full_stream: None,
            in_callback: false,
            fruitless_polls: 0,
            awaited: None,
            thread: None,
        });
        locked.tasks.live.push(index);
        // The thread is waiting for exactly this.
        let _ = announce.send((caller, index));
        Ok(())
    }

    fn live(&self, caller: Caller, index: usize, body: Box<dyn FnOnce() + Send>) {
        caller.assume();
        let mut state = self.state.lock();
        state.tasks[index].thread = Some(rustix::thread::gettid());
        Self::await_turn(&mut state, index);
        drop(state);
        let result = catch_unwind(AssertUnwindSafe(body));
        let mut state = self.state.lock();
        if let Err(payload) = result
            && !payload.is::<Killed>()
        {
            state.tasks.panic.get_or_insert(payload);
        }
        state.tasks[index].phase = Phase::Finished;
        state.tasks.live.retain(|live| *live != index);
        if state.tasks.foreign_seen.is_none() {
            let agent = state.tasks[index].agent;
            state.world.remove_agent(agent);
        }
        if caller.kind == ThreadKind::Program {
            state.stall.end();
        }
        self.schedule(&mut state, None);
    }

    /// Blocks until the run is over, and reports a thread that blocks where the scheduler cannot see it.
    pub fn supervise(&self) {
        let mut state = self.state.lock();
        let (mut limit, mut seen) = (self.settings.blocked_limit, (0, 0));
        // Neither measure counts waiting for a core, so a loaded machine raises no false alarm.
        let (mut slept, mut computed_before) = (Duration::ZERO, None);
        while !state.tasks.over {
            self.attention.wait_for(&mut state, SUPERVISOR_TICK);
            let life = (state.tasks.activity, state.world.progress);
            let running = |index: &&usize| matches!(state.tasks[**index].phase, Phase::Running);
            let running: Vec<usize> = state.tasks.live.iter().filter(running).copied().collect();
            if std::mem::replace(&mut seen, life) != life || running.is_empty() || state.tasks.over {
                (slept, computed_before) = (Duration::ZERO, None);
                continue;
            }
            let (asleep, times): (Vec<bool>, Vec<Duration>) =
                running.iter().map(|index| state.tasks[*index].inspect()).unzip();
            slept += SUPERVISOR_TICK * u32::from(!asleep.contains(&false));
            let total: Duration = times.iter().sum();
            let computed = total.saturating_sub(*computed_before.get_or_insert(total));
            if slept >= limit || computed >= limit.saturating_mul(COMPUTING_ALLOWANCE) {
                state.leave_outside(&running, slept + computed);
                limit = limit.min(WIND_DOWN);
                self.schedule(&mut state, None);
            }
        }
    }
}

impl State {
    fn leave_outside(&mut self, tasks: &[usize], silence: Duration) {
        tasks.iter().for_each(|index| self.tasks[*index].phase = Phase::Outside);
        if !self.stall.given_up {
            let mut culprit = self.tasks[tasks[0]].culprit();
            if !culprit.operation.is_empty() {
                culprit.operation.insert_str(0, "after ");
            }
            let waits_for =
                format!("something that the mock cannot see, and has for {silence:.1?} of real time");
            self.give_up(Some(Finding::BlockedOutside(Waiter { culprit, waits_for })));
        }
    }
}
