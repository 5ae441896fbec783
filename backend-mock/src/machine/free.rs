//! A machine that runs free: a worker thread, the real clock, and any threads or processes as ranks.

use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use symgpu_hal::raw::Wait;

use super::{Machine, State};
use crate::work::{FREE_SLICE, Push};

const SHORTEST_NAP: Duration = Duration::from_micros(20);
/// Nothing announces a store by the host or by another process, so blocked work is polled this often.
const LONGEST_NAP: Duration = Duration::from_millis(1);
const PUSH_INTERVAL: Duration = Duration::from_millis(10);
/// One push in this many goes to every parked warp.
const THOROUGH_PUSHES: u32 = 32;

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
fn nap(idle_since: Instant, longest: Duration) -> Duration {
    (idle_since.elapsed() / 8).min(longest).max(SHORTEST_NAP)
}

impl Machine {
    /// The worker's life.
    pub fn work(&self) {
        let mut state = self.state.lock();
        let (mut idle_since, mut pushed, mut pushes) = (Instant::now(), Instant::now(), 0u32);
        let mut thawing = false;
        while !state.closing {
            if thawing || pushed.elapsed() >= PUSH_INTERVAL {
                pushes = pushes.wrapping_add(1);
                let State { streams, world, .. } = &mut *state;
                let progress = world.progress;
                streams
                    .push_warps(world, if pushes % THOROUGH_PUSHES == 0 { Push::All } else { Push::Light });
                // One warp that gives up is usually the first of many.
                (thawing, pushed) = (world.progress != progress, Instant::now());
            }
            if state.burst() || thawing {
                idle_since = Instant::now();
                self.progress.notify_all();
                MutexGuard::bump(&mut state);
            } else if state.streams.active.is_empty() {
                self.attention.wait(&mut state);
                (idle_since, pushed) = (Instant::now(), Instant::now());
            } else {
                self.attention.wait_for(&mut state, nap(idle_since, LONGEST_NAP));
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
        let start = Instant::now();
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
                self.progress.wait_for(&mut state, nap(start, wait.nap).min(left));
            }
        }
    }
}
