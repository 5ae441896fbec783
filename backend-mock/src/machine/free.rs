//! A machine that runs free: a worker thread, the real clock, and any threads or processes as ranks.

use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use symgpu_hal::raw::{Polling, Wait};

use super::{Machine, State};
use crate::work::{FREE_SLICE, Push};

const SHORTEST_POLL: Duration = Duration::from_micros(20);
/// Nothing announces a store by the host or by another process, so blocked work is polled this often.
const LONGEST_POLL: Duration = Duration::from_millis(1);
/// Parked warps are pushed this long after work last got somewhere, and then at doubling intervals. Most waits
/// are just for a slow peer, from which a push would take the processor.
const FIRST_PUSH: Duration = Duration::from_millis(20);
const LONGEST_PUSH_INTERVAL: Duration = Duration::from_millis(100);
const BUSY_PUSH_INTERVAL: Duration = Duration::from_secs(1);
/// Pushes that get nowhere take at most one part in this many of the worker's time.
const PUSH_SHARE: u32 = 8;
/// One push in this many goes to every parked warp.
const THOROUGH_PUSHES: u32 = 8;

/// When to push parked warps.
struct RetryTimer {
    progress: u64,
    stalled: Instant,
    pushed: Instant,
    rest: Duration,
    pushes: u32,
    /// Whether the last push got somewhere. One warp that gives up is usually the first of many.
    advancing: bool,
}

impl RetryTimer {
    fn new() -> Self {
        let now = Instant::now();
        Self { progress: 0, stalled: now, pushed: now, rest: Duration::ZERO, pushes: 0, advancing: false }
    }

    fn push_if_due(&mut self, State { streams, world, .. }: &mut State) {
        let now = Instant::now();
        if std::mem::replace(&mut self.progress, world.progress) != world.progress {
            self.stalled = now;
        }
        let interval = match now - self.stalled < FIRST_PUSH {
            true => BUSY_PUSH_INTERVAL,
            false => {
                self.pushed.saturating_duration_since(self.stalled).min(LONGEST_PUSH_INTERVAL).max(self.rest)
            }
        };
        if self.advancing || now - self.pushed >= interval {
            self.pushes = self.pushes.wrapping_add(1);
            streams.push_warps(
                world,
                if self.pushes.is_multiple_of(THOROUGH_PUSHES) { Push::All } else { Push::Light },
            );
            self.rest = (now.elapsed() * PUSH_SHARE).min(BUSY_PUSH_INTERVAL / 2);
            (self.advancing, self.pushed) = (world.progress != self.progress, Instant::now());
        }
    }
}

impl State {
    /// Runs device work for a short while, and says whether there was any.
    fn burst(&mut self) -> bool {
        if self.poll_is_due() || self.streams.busy().all(|(_, stream)| stream.blocked) {
            self.poll_streams();
        }
        let start = self.world.effort;
        while self.world.effort - start < FREE_SLICE && self.run_some_stream() {}
        self.world.effort != start
    }
}

/// Sleeping for a share of the time so far bounds the delay that polling adds.
fn poll_interval(idle_since: Instant, longest: Duration) -> Duration {
    (idle_since.elapsed() / 8).min(longest).max(SHORTEST_POLL)
}

impl Machine {
    /// The worker thread's loop, which runs device work until the machine is closed.
    pub fn work(&self) {
        let mut state = self.state.lock();
        let (mut idle_since, mut retry_timer) = (Instant::now(), RetryTimer::new());
        while !state.closing {
            retry_timer.push_if_due(&mut state);
            if state.burst() || retry_timer.advancing {
                idle_since = Instant::now();
                self.progress.notify_all();
                MutexGuard::bump(&mut state);
            } else if state.streams.active.is_empty() {
                self.attention.wait(&mut state);
                (idle_since, retry_timer) = (Instant::now(), RetryTimer::new());
            } else {
                self.attention.wait_for(&mut state, poll_interval(idle_since, LONGEST_POLL));
                let State { streams, world, .. } = &mut *state;
                streams.push_warps(world, Push::Timers);
            }
        }
    }

    /// Ends the worker.
    pub fn close(&self) {
        self.state.lock().closing = true;
        self.attention.notify_all();
    }

    /// [`Host::wait`](symgpu_hal::raw::Host::wait) on a free machine. The waiter helps with device work.
    pub fn wait_free(&self, wait: Wait<'_>, ready: &mut (dyn FnMut() -> bool + Send)) -> bool {
        let (_polling, start) = (Polling::begin(), Instant::now());
        loop {
            let (now, progress) = {
                let state = self.state.lock();
                (Duration::from_nanos(state.world.now()), state.world.progress)
            };
            if ready() {
                return true;
            }
            let left = wait.deadline.map_or(Duration::MAX, |deadline| deadline.saturating_sub(now));
            if left.is_zero() {
                return false;
            }
            let mut state = self.state.lock();
            if state.burst() {
                self.progress.notify_all();
            } else if state.world.progress == progress {
                self.progress.wait_for(
                    &mut state,
                    poll_interval(start, wait.nap).min(left).min(Polling::LONGEST_SLEEP),
                );
            }
        }
    }
}
