//! What a running case is given.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use symgpu_hal::{Device, Platform, Pod, Result, Stream, StreamOptions};
use symgpu_team::TeamOptions;

use super::{Verdict, skip};
use crate::run::{self, Request};

/// One rank's view of a case.
pub(crate) struct Context {
    platform: Platform,
    device: OnceLock<Device>,
    ordinals: Vec<usize>,
    rank: usize,
    timeout: Duration,
    processes: bool,
    seed: u64,
    soak: Duration,
    draws: AtomicU64,
}

impl Context {
    pub fn new(platform: &Platform, request: &Request, rank: Option<usize>) -> Self {
        let all = || (0..platform.device_count().max(1)).collect();
        Self {
            platform: platform.clone(),
            device: OnceLock::new(),
            ordinals: if request.devices.is_empty() { all() } else { request.devices.clone() },
            rank: rank.unwrap_or(0),
            timeout: request.timeout,
            processes: request.process_rank.is_some(),
            seed: request.case.bytes().fold(request.seed, |seed, byte| mix(seed, byte.into())),
            soak: request.soak,
            draws: AtomicU64::new(0),
        }
    }

    /// For a rank that has its device already.
    pub fn on(self, device: &Device) -> Self {
        let first = device.ordinal() + self.ordinals.len() - self.rank % self.ordinals.len();
        Self {
            ordinals: (0..self.ordinals.len()).map(|at| (first + at) % self.ordinals.len()).collect(),
            ..self
        }
    }

    pub fn platform(&self) -> &Platform {
        &self.platform
    }

    /// The ordinal of the device that the suite gives to `rank`.
    pub fn ordinal_of(&self, rank: usize) -> usize {
        self.ordinals[rank % self.ordinals.len()]
    }

    /// This rank's device, which is opened on first use.
    pub fn device(&self) -> &Device {
        if let Some(device) = self.device.get() {
            return device;
        }
        // Opened outside the cell's lock, as a simulator may switch threads here.
        let device = self.platform.device(self.ordinal_of(self.rank)).expect("the device should open");
        self.device.get_or_init(|| device)
    }

    /// A device other than this rank's, or a skip.
    pub fn other_device(&self) -> Verdict<Device> {
        match self.ordinals.iter().find(|&&ordinal| ordinal != self.ordinal_of(self.rank)) {
            Some(&ordinal) => Ok(self.platform.device(ordinal)?),
            None => skip("it needs two devices"),
        }
    }

    /// A new stream on this rank's device, whose waits end before the case's deadline.
    #[track_caller]
    pub fn stream(&self) -> Result<Stream> {
        self.stream_on(self.device())
    }

    /// As [`stream`](Self::stream), on any device.
    #[track_caller]
    pub fn stream_on(&self, device: &Device) -> Result<Stream> {
        device.stream_with(StreamOptions::new().timeout(self.timeout))
    }

    /// The options of the case's team, for a team that it forms itself.
    pub fn team_options(&self) -> TeamOptions {
        TeamOptions::new().timeout(self.timeout).devices(self.ordinals.iter().copied())
    }

    /// Whether each rank is a process.
    pub fn has_processes(&self) -> bool {
        self.processes
    }

    /// Whether a CPU plays the device. Work is then thousands of times slower, so a case may do less of it.
    pub fn is_simulated(&self) -> bool {
        self.platform.backend().inspector().is_some()
            || self.device().info().name.to_lowercase().contains("mock")
    }

    /// `small` on a simulated device, and `full` on a real one.
    pub fn scale<T>(&self, small: T, full: T) -> T {
        if self.is_simulated() { small } else { full }
    }

    /// A generator that depends on the seed, the case and `key`, and is the same on every rank.
    pub fn rng(&self, key: u64) -> fastrand::Rng {
        fastrand::Rng::with_seed(mix(self.seed, key))
    }

    /// Elements with random bits, the same on every rank that passes this `key`.
    pub fn random_for<T: Pod>(&self, key: u64, len: usize) -> Vec<T> {
        let mut values = vec![T::zeroed(); len];
        self.rng(key).fill(bytemuck::cast_slice_mut(&mut values));
        values
    }

    /// Elements with random bits, which differ with each call and on each rank.
    pub fn random<T: Pod>(&self, len: usize) -> Vec<T> {
        self.random_for(mix(!(self.rank as u64), self.draws.fetch_add(1, Ordering::Relaxed)), len)
    }

    /// Gives all work that can run the time to do so, before a check that some work has not.
    pub fn pause(&self) {
        self.platform.sleep(Duration::from_millis(15));
    }

    /// How long the soak goes on.
    pub fn soak(&self) -> Duration {
        self.soak
    }

    /// Shows `text` beside the case's pass.
    pub fn note(&self, text: String) {
        run::note(text);
    }

    /// Ends this rank's process as `kill -9` does. The case is marked `processes` and `destructive`.
    pub fn die(&self) -> ! {
        assert!(self.processes, "only a rank that is a process can be killed");
        run::die()
    }

    /// Ends this rank's process as returning from `main` does. The case is marked `processes` and `unchecked`.
    pub fn exit(&self) -> ! {
        assert!(self.processes, "only a rank that is a process can exit");
        run::exit()
    }
}

fn mix(seed: u64, key: u64) -> u64 {
    fastrand::Rng::with_seed(fastrand::Rng::with_seed(seed).u64(..) ^ key).u64(..)
}
