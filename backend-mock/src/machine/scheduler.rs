//! The runner's scheduler: one thread runs at a time, and a seed decides what comes next.
//!
//! There is no scheduler thread. The thread that gives way runs device work and evaluates the conditions of
//! blocked threads until a thread is chosen, so most waits cost no context switch.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use smallvec::SmallVec;
use symgpu_hal::raw::{Wait, WaitKind};

use super::streams::QUEUE_DEPTH;
use super::tasks::{Phase, Waiting};
use super::{Caller, Locked, Machine, State, ThreadKind};

/// The simulated time that a call of the safe API takes.
const CALL_NANOSECONDS: u64 = 500;
/// A thread that polls this often in vain is taken to wait.
const POLLS_PER_WAIT: u32 = 1000;
/// For this long after a foreign thread was seen, simulated time keeps to the real clock.
const FOREIGN_GRACE: Duration = Duration::from_millis(500);
const FOREIGN_POLL: Duration = Duration::from_micros(200);

type Guard<'a> = MutexGuard<'a, State>;

#[derive(Clone, Copy)]
enum Choice {
    Task(usize),
    Stream(u64),
}

impl State {
    fn choose(&mut self, threads_too: bool) -> Option<Choice> {
        let schedule = &self.world.schedule;
        let mut choices: SmallVec<[(Choice, u64); 16]> = SmallVec::new();
        for &index in &self.tasks.live {
            if threads_too && matches!(self.tasks[index].phase, Phase::Runnable) {
                choices.push((Choice::Task(index), self.tasks[index].speed * schedule.thread_bias));
            }
        }
        for (id, stream) in self.streams.busy().filter(|(_, stream)| !stream.blocked) {
            choices.push((Choice::Stream(id), stream.speed * schedule.stream_bias));
        }
        let total: u64 = choices.iter().map(|(_, weight)| weight).sum();
        let mut ticket = self.world.rng.u64(..total.max(1));
        let &(choice, _) = choices.iter().find(|(_, weight)| {
            ticket = ticket.wrapping_sub(*weight);
            ticket >= total
        })?;
        if self.world.rng.u32(..32) == 0 {
            let speed = self.world.draw_speed();
            match choice {
                Choice::Task(index) => self.tasks[index].speed = speed,
                Choice::Stream(id) => {
                    self.streams.get_mut(id).into_iter().for_each(|stream| stream.speed = speed)
                }
            }
        }
        Some(choice)
    }

    fn run_stream(&mut self, id: u64) {
        let steps = self.world.rng.u32(1..=8);
        self.streams.run(&mut self.world, id, steps);
    }

    /// Runs one stream that is not blocked, if there is one.
    pub(super) fn run_some_stream(&mut self) -> bool {
        let choice = self.choose(false);
        if let Some(Choice::Stream(id)) = choice {
            self.run_stream(id);
        }
        choice.is_some()
    }

    /// Polling the waiters after every step would cost more than the steps.
    pub(super) fn poll_is_due(&mut self) -> bool {
        self.world.effort >= 4 * self.world.poll_cost && self.world.rng.bool()
    }

    pub(super) fn poll_streams(&mut self) {
        (self.world.effort, self.world.poll_cost) = (0, 0);
        self.streams.poll(&mut self.world);
    }

    fn running(&self) -> usize {
        self.tasks.alive().filter(|task| matches!(task.phase, Phase::Running)).count()
    }

    /// Lets the threads that poll in loops of their own look again.
    fn release_pollers(&mut self) {
        for position in 0..self.tasks.live.len() {
            let index = self.tasks.live[position];
            if matches!(self.tasks[index].phase, Phase::Waiting(Waiting { ready: None, .. })) {
                self.tasks[index].phase = Phase::Runnable;
            }
        }
    }

    fn hand_over(&mut self, index: usize) {
        self.tasks.current = index;
        self.tasks.activity += 1;
        self.tasks[index].phase = Phase::Running;
        self.tasks[index].wake.notify_one();
        self.world.effort += 64;
    }
}

impl Machine {
    pub(super) fn await_turn(state: &mut Guard<'_>, me: usize) {
        let wake = state.tasks[me].wake.clone();
        wake.wait_while(state, |state| !matches!(state.tasks[me].phase, Phase::Running));
    }

    /// Runs the machine until a thread has been given its turn, and then blocks until `me` has.
    pub(super) fn schedule(&self, state: &mut Guard<'_>, me: Option<usize>) {
        let (mut quiet_polls, progress) = (0, state.world.progress);
        while !me.is_some_and(|me| matches!(state.tasks[me].phase, Phase::Running)) {
            match state.choose(true) {
                Some(Choice::Task(index)) => {
                    state.hand_over(index);
                    break;
                }
                Some(Choice::Stream(id)) => {
                    state.run_stream(id);
                    quiet_polls = 0;
                    if state.poll_is_due() {
                        self.poll(state);
                        if state.world.progress != progress {
                            state.release_pollers();
                        }
                    }
                }
                // One condition may do what another waits for, so a stall takes two quiet rounds.
                None if quiet_polls < 2 => {
                    quiet_polls += 1;
                    self.poll(state);
                }
                // Only foreign threads, or ones that blocked outside, let two run at once.
                None if state.running() > 0 => break,
                None => {
                    quiet_polls = 1;
                    let foreign = state.tasks.foreign_seen.is_some_and(|seen| seen.elapsed() < FOREIGN_GRACE);
                    if foreign && state.tasks.alive().any(|task| task.kind == ThreadKind::Program) {
                        Self::keep_real_time(state);
                    } else if !state.pass_time() {
                        state.tasks.over = true;
                        self.attention.notify_all();
                        break;
                    }
                    state.release_pollers();
                }
            }
        }
        if let Some(me) = me {
            Self::await_turn(state, me);
        }
    }

    fn keep_real_time(state: &mut Guard<'_>) {
        let start = Instant::now();
        MutexGuard::unlocked(state, || std::thread::sleep(FOREIGN_POLL));
        state.world.spend(start.elapsed().as_nanos() as u64);
        state.push_warps_if_due();
    }

    /// Wakes the streams and the threads that can go on.
    fn poll(&self, state: &mut Guard<'_>) {
        state.push_warps_now_and_then();
        for index in SmallVec::<[usize; 32]>::from_slice(&state.tasks.live) {
            let task = &mut state.tasks[index];
            let Phase::Waiting(waiting @ Waiting { ready: Some(_), borrowed: false, .. }) = &mut task.phase
            else {
                continue;
            };
            waiting.borrowed = true;
            let Waiting { ready, kind, deadline, .. } = *waiting;
            let owner = Caller { polling: true, ..task.caller };
            let woken = MutexGuard::unlocked(state, || {
                let me = owner.assume();
                // SAFETY: the owner stays in its wait while the condition is borrowed, and nobody else calls it.
                let woken =
                    catch_unwind(AssertUnwindSafe(|| ready.is_some_and(|ready| unsafe { (*ready)() })));
                me.assume();
                woken
            });
            let expired = matches!(woken, Ok(false));
            if expired && deadline.is_none_or(|deadline| state.world.now() < deadline) {
                if let Phase::Waiting(waiting) = &mut state.tasks[index].phase {
                    waiting.borrowed = false;
                }
                continue;
            }
            (state.tasks[index].phase, state.tasks[index].woken) = (Phase::Runnable, woken);
            match owner.kind {
                ThreadKind::Program if expired && kind == WaitKind::Needed => state.stall.interrupt(),
                ThreadKind::Program => state.stall.end(),
                _ => {}
            }
        }
        state.poll_streams();
        state.world.poll_cost += 8 * state.tasks.live.len() as u64;
    }

    /// Blocks a task until its condition holds or its deadline passes.
    fn block(
        &self,
        state: &mut Guard<'_>,
        me: usize,
        wait: &Wait<'_>,
        ready: Option<&mut (dyn FnMut() -> bool + Send)>,
    ) -> bool {
        type Ready<'a> = Option<*mut (dyn FnMut() -> bool + Send + 'a)>;
        type What<'a> = *const (dyn fmt::Display + Sync + 'a);
        // SAFETY: only the lifetimes change. The pointers are dropped with `Phase::Waiting`, before this returns.
        let (what, ready) = unsafe {
            std::mem::transmute::<(What<'_>, Ready<'_>), (What<'static>, Ready<'static>)>((
                wait.what,
                ready.map(std::ptr::from_mut),
            ))
        };
        let deadline = wait
            .deadline
            .and_then(|deadline| i64::try_from(deadline.as_nanos()).ok())
            .map(|time| time as u64);
        let task = &mut state.tasks[me];
        task.caller = Caller::of(self.id);
        task.phase = Phase::Waiting(Waiting { what, ready, kind: wait.kind, deadline, borrowed: false });
        self.schedule(state, Some(me));
        std::mem::replace(&mut state.tasks[me].woken, Ok(true)).unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Does the waiting that an earlier free, or a call on a full stream, owes.
    fn finish_blocked_calls(&self, state: &mut Guard<'_>, me: usize) {
        if let Some(marker) = state.tasks[me].full_stream.take().filter(|marker| !marker.is_reached()) {
            let what =
                format!("space on {}, which is full with {QUEUE_DEPTH} pieces of work", marker.place());
            self.block(state, me, &Wait::needed(&what, Duration::MAX), Some(&mut || marker.is_reached()));
        }
        state.tasks[me].held_by.retain(|marker| !marker.is_reached());
        while let Some(marker) = state.tasks[me].held_by.last().cloned() {
            let what = format!("a free to return, which waits for the work on {}", marker.place());
            self.block(state, me, &Wait::needed(&what, Duration::MAX), Some(&mut || marker.is_reached()));
            state.tasks[me].held_by.pop();
        }
    }

    /// [`Host::wait`](symgpu_hal::raw::Host::wait) under the runner.
    pub fn wait_simulated(&self, wait: Wait<'_>, ready: &mut (dyn FnMut() -> bool + Send)) -> bool {
        let caller = self.lock().caller;
        let (Some(me), false) = (caller.task, caller.kind == ThreadKind::Foreign || caller.polling) else {
            return self.wait_foreign(wait, ready);
        };
        self.finish_blocked_calls(&mut self.state.lock(), me);
        if ready() {
            return true;
        }
        let mut state = self.state.lock();
        (state.tasks[me].fruitless_polls, state.tasks[me].awaited) = (0, None);
        self.block(&mut state, me, &wait, Some(ready))
    }

    /// A thread that the runner did not start has no turn to give up. Its parent probably holds the turn while
    /// it waits for this thread, so this thread keeps the machine going, and each such thread lends out one more turn.
    fn wait_foreign(&self, wait: Wait<'_>, ready: &mut (dyn FnMut() -> bool + Send)) -> bool {
        while !ready() {
            let Locked { mut state, .. } = self.lock();
            if wait.deadline.is_some_and(|deadline| u128::from(state.world.now()) >= deadline.as_nanos()) {
                return false;
            }
            state.tasks.foreign_waiters += 1;
            self.poll(&mut state);
            let lend = state.running() <= state.tasks.foreign_waiters;
            match state.choose(lend) {
                Some(Choice::Task(index)) => state.hand_over(index),
                Some(Choice::Stream(id)) => {
                    state.run_stream(id);
                    (0..64).take_while(|_| state.run_some_stream()).count();
                }
                None => Self::keep_real_time(&mut state),
            }
            state.tasks.foreign_waiters -= 1;
        }
        true
    }
}

impl Locked<'_> {
    /// A call of the safe API begins, at which the thread may have to give way.
    pub fn reach_switch_point(&mut self) {
        let (machine, caller, state) = (self.machine, self.caller, &mut self.state);
        state.tasks.activity += 1;
        state.world.spend(CALL_NANOSECONDS);
        let (Some(me), false) = (caller.task, caller.polling) else { return };
        if caller.kind == ThreadKind::Foreign {
            state.poll_streams();
            state.run_some_stream();
            return;
        }
        state.tasks[me].caller = caller;
        machine.finish_blocked_calls(state, me);
        let (polls, odds) = (state.tasks[me].fruitless_polls, state.world.schedule.calls_per_switch);
        if polls >= POLLS_PER_WAIT {
            state.tasks[me].fruitless_polls = 0;
            machine.block(state, me, &Wait::idle(&"something that it polls in a loop", Duration::ZERO), None);
        } else if state.world.rng.u32(..odds) == 0 {
            state.world.effort += 16;
            state.tasks[me].phase = Phase::Runnable;
            if state.poll_is_due() {
                machine.poll(state);
            }
            machine.schedule(state, Some(me));
        }
    }
}
