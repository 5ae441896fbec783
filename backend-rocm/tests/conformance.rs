//! The conformance suite on this machine's devices. Without any, each case is skipped with the reason.

use std::process::ExitCode;

use symgpu_conformance::{Job, Setup, Suite, Target};
use symgpu_hal::{Platform, Result};
use symgpu_rocm::Rocm;

struct Devices;

impl Target for Devices {
    fn run(&self, _: &Setup, job: Job) -> Result<()> {
        job(&Platform::new(Rocm::load()?))
    }

    fn excuse(&self, _: &Setup) -> Option<String> {
        Rocm::load().err().map(|error| error.cause().to_owned())
    }
}

fn main() -> ExitCode {
    // Ranks share devices here, and each needs a hardware queue.
    Suite::new("rocm", Devices).env("GPU_MAX_HW_QUEUES", "16").test_main()
}
