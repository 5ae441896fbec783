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
    // Ranks share cards here, so each needs a hardware queue, and its copies must stay in that queue.
    let suite = Suite::new("rocm", Devices).env("GPU_MAX_HW_QUEUES", "16");
    suite.env("GPU_FORCE_BLIT_COPY_SIZE", "1048576").test_main()
}
