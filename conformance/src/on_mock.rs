//! The mock as a target.

use symgpu_hal::Result;
use symgpu_mock::{Checks, Mock};

use crate::{Job, Setup, Target};

/// As many devices as the facade's mock has, so that `--devices` means the same for both.
const DEVICES: usize = 8;

/// A new simulated machine for each case, with the case's seed and every check that the case allows.
///
/// Ranks that are threads run under the mock's scheduler. Ranks that are processes run free.
#[derive(Clone, Debug, Default)]
pub struct OnMock(Mock);

impl OnMock {
    /// The mock's default machine.
    pub fn new() -> Self {
        Self::default()
    }
}

/// A machine with other limits or features. Its ranks, devices and seed are set for each case.
impl From<Mock> for OnMock {
    fn from(machine: Mock) -> Self {
        Self(machine)
    }
}

impl Target for OnMock {
    fn run(&self, setup: &Setup, job: Job) -> Result<()> {
        let devices = setup.devices.iter().max().map_or(DEVICES.max(setup.ranks), |last| last + 1);
        // The mock sizes a device by the ranks that share it.
        let placed = setup.devices.iter().cycle().take(setup.ranks.max(DEVICES));
        let sharers = setup.devices.iter().map(|&device| placed.clone().filter(|&&on| on == device).count());
        let mut mock =
            self.0.clone().devices(devices).ranks(devices * sharers.max().unwrap_or(1)).seed(setup.seed);
        if !setup.checks {
            mock = mock.checks(Checks::none());
        }
        if setup.expects_timeouts {
            mock = mock.expire_deadlines(true);
        }
        if setup.processes {
            job(&mock.platform()?)
        } else {
            mock.run_platform(move |platform| job(platform))
        }
    }
}
