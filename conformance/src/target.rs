//! What the cases run on.

use std::sync::Arc;

use symgpu_hal::{Platform, Result};

/// One case, ready to run on a platform.
pub type Job = Arc<dyn Fn(&Platform) -> Result<()> + Send + Sync>;

/// A way to get a backend's platform. Any `Fn() -> Result<Platform>` is one.
///
/// It is called in a worker process, once for each case.
pub trait Target: Send + Sync + 'static {
    /// Runs `job` once. An error fails the case.
    fn run(&self, setup: &Setup, job: Job) -> Result<()>;

    /// Why such a case must be skipped here, if it must.
    fn excuse(&self, _setup: &Setup) -> Option<String> {
        None
    }
}

impl<F: Fn() -> Result<Platform> + Send + Sync + 'static> Target for F {
    fn run(&self, _: &Setup, job: Job) -> Result<()> {
        job(&self()?)
    }
}

/// What a case needs. A simulator builds its machine from this; a driver can ignore it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup {
    /// The seed of the case's data, and of a simulator's schedule.
    pub seed: u64,
    /// The size of its team, if it has one.
    pub ranks: usize,
    /// The ordinals that ranks take in turn. An empty list stands for all devices.
    pub devices: Vec<usize>,
    /// Whether this process is one rank among several processes.
    pub processes: bool,
    /// Whether a wait is meant to time out.
    pub expects_timeouts: bool,
    /// Whether it is free of races, leaks and faults, so that a checker may watch it.
    pub checks: bool,
    /// Whether it faults the device or kills a rank.
    pub destructive: bool,
    /// Whether it uses over 2 GiB.
    pub large: bool,
}
