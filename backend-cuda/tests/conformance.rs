//! The conformance suite on this machine's devices. Without any, each case is skipped with the reason.

use std::process::ExitCode;

use symgpu_conformance::{Job, Setup, Suite, Target};
use symgpu_cuda::Cuda;
use symgpu_hal::{Platform, Result};

struct Devices;

impl Target for Devices {
    fn run(&self, _: &Setup, job: Job) -> Result<()> {
        job(&Platform::new(Cuda::load()?))
    }

    fn excuse(&self, _: &Setup) -> Option<String> {
        Cuda::load().err().map(|error| error.cause().to_owned())
    }
}

fn main() -> ExitCode {
    Suite::new("cuda", Devices).env("CUDA_DEVICE_MAX_CONNECTIONS", "32").test_main()
}
