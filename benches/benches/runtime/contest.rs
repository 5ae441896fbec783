//! Several ways to do one thing, measured by criterion and then in turns.
//!
//! Host times drift by more than the differences of interest, and taking turns cancels that.

use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode};

const ROUNDS: usize = 21;
const TURN: Duration = Duration::from_millis(4);
/// Calls between two waits. More would fill the driver's queue, and time the device instead of the host.
const BURST: u64 = 256;

/// Does the work so many times, and says how long that took.
type Timer<'a> = Box<dyn FnMut(u64) -> Duration + 'a>;

pub struct Contest<'a> {
    name: &'a str,
    entrants: Vec<(&'a str, Timer<'a>)>,
}

impl<'a> Contest<'a> {
    pub fn new(name: &'a str) -> Self {
        Self { name, entrants: Vec::new() }
    }

    pub fn timed(mut self, name: &'a str, timer: impl FnMut(u64) -> Duration + 'a) -> Self {
        self.entrants.push((name, Box::new(timer)));
        self
    }

    /// Times the host's part of `call`.
    pub fn on_host(self, name: &'a str, mut call: impl FnMut() + 'a, wait: impl Fn() + 'a) -> Self {
        self.timed(name, move |count| {
            let bursts = (0..count).step_by(BURST as usize).map(|done| {
                let start = Instant::now();
                (0..BURST.min(count - done)).for_each(|_| call());
                let took = start.elapsed();
                wait();
                took
            });
            bursts.sum()
        })
    }

    /// Times `call` until its work is done.
    pub fn until_done(self, name: &'a str, mut call: impl FnMut() + 'a, wait: impl Fn() + 'a) -> Self {
        self.timed(name, move |count| {
            let start = Instant::now();
            (0..count).for_each(|_| call());
            wait();
            start.elapsed()
        })
    }

    /// Returns whether the filter chose all entrants, so that there are results to check.
    pub fn run(mut self, criterion: &mut Criterion) -> bool {
        let mut group = criterion.benchmark_group(self.name);
        group.sampling_mode(SamplingMode::Flat);
        let mut latest = vec![None; self.entrants.len()];
        for ((name, timer), each) in self.entrants.iter_mut().zip(&mut latest) {
            group.bench_function(*name, |bencher| {
                if each.is_none() {
                    timer(1);
                }
                bencher.iter_custom(|count| {
                    let took = timer(count);
                    *each = Some(took.div_f64(count as f64));
                    took
                });
            });
        }
        group.finish();
        let Some(each) = latest.into_iter().collect::<Option<Vec<_>>>() else { return false };
        self.take_turns(&each);
        true
    }

    fn take_turns(&mut self, each: &[Duration]) {
        let mut times = vec![[0.0; ROUNDS]; each.len()];
        for round in 0..ROUNDS {
            for (((_, timer), each), times) in self.entrants.iter_mut().zip(each).zip(&mut times) {
                let count = TURN.div_duration_f64(*each).ceil();
                times[round] = timer(count as u64).as_secs_f64() / count;
            }
        }
        let median = |mut values: [f64; ROUNDS]| *values.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1;
        println!("{}, median of {ROUNDS} turns:", self.name);
        for ((name, _), own) in self.entrants.iter().zip(&times) {
            let ratio = median(std::array::from_fn(|round| own[round] / times[0][round]));
            let (micros, baseline) = (median(*own) * 1e6, self.entrants[0].0);
            println!(
                "  {name:<28}{micros:>12.3} µs{ratio:>9.3} times the time of {baseline} ({:.2}x)",
                1.0 / ratio
            );
        }
    }
}
