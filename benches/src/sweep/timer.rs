//! How a call is timed: by the host's clock, from a common start until the slowest rank's stream is done.

use std::cell::Cell;
use std::time::{Duration, Instant};

use symgpu::{Event, Graph, Result, Stream, Team};

use super::hand_over::to_first_rank;
use super::{Sweep, traffic};

pub(super) struct Timer<'a> {
    pub sweep: &'a Sweep,
    pub team: &'a Team,
    pub stream: &'a Stream,
    pub iterations: u32,
    rounds: usize,
    warmups: u32,
    /// How long to wait before polling for the end of a round: most of the time of the fastest round so far.
    quiet: Cell<Duration>,
    /// On the mock, the load on the busiest link for one call of the latest timed rounds.
    pub link_bytes: Cell<Option<u64>>,
}

impl<'a> Timer<'a> {
    pub fn new(sweep: &'a Sweep, team: &'a Team, stream: &'a Stream, bytes: u64) -> Self {
        // The mock's times mean nothing, so it only has to check.
        let (iterations, rounds, warmups) = match team.platform().backend().inspector() {
            Some(_) => (2, 1, sweep.warmups.min(1)),
            None => (if bytes > 32 << 20 { 10 } else { 100 }, 7, sweep.warmups),
        };
        Self {
            sweep,
            team,
            stream,
            iterations: sweep.iterations.unwrap_or(iterations).max(1),
            rounds,
            warmups,
            quiet: Cell::default(),
            link_bytes: Cell::default(),
        }
    }

    /// The rank after this one, round a ring.
    pub fn next(&self) -> usize {
        (self.team.rank() + 1) % self.team.size()
    }

    /// The rank before this one.
    pub fn previous(&self) -> usize {
        (self.team.rank() + self.team.size() - 1) % self.team.size()
    }

    /// How often [`time`](Self::time) runs its call.
    pub fn calls(&self) -> u64 {
        u64::from(self.warmups)
            + u64::from(self.iterations) * (self.rounds as u64 + u64::from(self.sweep.graph))
    }

    /// Microseconds for one `call`.
    pub fn time(&self, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
        self.time_batches(|calls| (0..calls).try_for_each(|_| call()))
    }

    /// Microseconds for one call, of which `batch` queues as many as it is told.
    pub fn time_batches(&self, mut batch: impl FnMut(u32) -> Result<()>) -> Result<f64> {
        batch(self.warmups)?;
        Ok(self.time_rounds(|| batch(self.iterations))? / f64::from(self.iterations))
    }

    /// Microseconds for the median `round`.
    pub fn time_rounds(&self, mut round: impl FnMut() -> Result<()>) -> Result<f64> {
        // Releasing what the size before has dropped would hold up this one's launches.
        self.stream.synchronize()?;
        self.team.host_barrier()?;
        self.team.platform().settle(self.team.timeout())?;
        self.team.host_barrier()?;
        let graph = self.sweep.graph.then(|| self.stream.capture(|_| round())).transpose()?;
        // Making a large graph can wait for running kernels, so none may wait for this rank yet.
        self.team.host_barrier()?;
        // A graph's first replay is slower.
        graph.iter().try_for_each(|graph| self.stream.replay(graph))?;
        let mut replays = graph.map(|graph| vec![(self.stream.clone(), graph)]);
        if self.sweep.one_thread {
            replays = replays.map(|own| to_first_rank(self.team, own)).transpose()?;
        }
        let mut time = || match &replays {
            Some(replays) => self.time_replays(replays),
            None => self.time_once(&mut round),
        };
        self.stream.synchronize()?;
        let (mut times, before) = (Vec::new(), traffic::counts(self.team)?);
        for _ in 0..self.rounds {
            times.push(time()?);
            self.quiet.set(Duration::from_secs_f64(times.iter().copied().fold(1e6, f64::min) * 0.8e-6));
        }
        self.quiet.take();
        if let (Some(before), Some(after)) = (before, traffic::counts(self.team)?) {
            let calls = u64::from(self.iterations) * self.rounds as u64;
            self.link_bytes.set(Some(traffic::busiest(&before, &after).div_ceil(calls)));
        }
        times.sort_by(f64::total_cmp);
        Ok(times[times.len() / 2])
    }

    /// Microseconds for one `run`.
    pub fn time_once(&self, run: impl FnOnce() -> Result<()>) -> Result<f64> {
        self.time_until_event(|| {
            run()?;
            self.stream.record().map(Some)
        })
    }

    fn time_replays(&self, replays: &[(Stream, Graph)]) -> Result<f64> {
        let Some(((last, _), others)) = replays.split_last() else {
            return self.time_until_event(|| Ok(None));
        };
        self.time_until_event(|| {
            replays.iter().try_for_each(|(stream, graph)| stream.replay(graph))?;
            // One event stands for all, as polling each would add 2 µs a stream after the work is done.
            others.iter().try_for_each(|(stream, _)| last.wait(&stream.record()?))?;
            last.record().map(Some)
        })
    }

    fn time_until_event(&self, queue: impl FnOnce() -> Result<Option<Event>>) -> Result<f64> {
        self.stream.synchronize()?;
        self.team.host_barrier()?;
        let start = Instant::now();
        let event = queue()?;
        // A poll takes the driver's lock, which ranks that are still queueing, and DMA proxies, need too.
        self.team.host_barrier()?;
        pause_until(start + self.quiet.get());
        if let Some(done) = event {
            // A long wait sleeps between its polls, which would add more to the time than these pauses do.
            while !done.is_reached()? {
                if start.elapsed().as_secs() > 0 {
                    done.synchronize()?;
                }
                pause_until(Instant::now() + start.elapsed() / 400);
            }
        }
        let elapsed = start.elapsed().as_secs_f64() * 1e6;
        Ok(self.team.all_gather(elapsed)?.into_iter().fold(0.0, f64::max))
    }
}

fn pause_until(end: Instant) {
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        // A yield can take some microseconds.
        if left > Duration::from_micros(10) { std::thread::yield_now() } else { std::hint::spin_loop() }
    }
}
