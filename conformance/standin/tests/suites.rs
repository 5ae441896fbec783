//! The conformance suite on both unmodified backends, over the stand-in's 8 devices.

#[allow(dead_code)]
#[path = "drivers/rig.rs"]
mod rig;

use std::process::ExitCode;

use symgpu_conformance::{Job, Setup, Suite, Target, test_main};
use symgpu_hal::{Error, ErrorKind, Platform, Result};

use crate::rig::{CUDA_13, Driver, HIP_6_3, HIP_7_2};

const DEVICES: usize = 8;

impl Target for Driver {
    fn run(&self, setup: &Setup, job: Job) -> Result<()> {
        let outcome = job(&Platform::new(self.load()?));
        let complaints = match outcome {
            Ok(()) if setup.checks => rig::complaints(DEVICES),
            _ => rig::report().misuses,
        };
        match complaints.is_empty() {
            true => outcome,
            false => Err(Error::new(
                ErrorKind::CheckFailed,
                format!("the stand-in says: {}", complaints.join("; ")),
            )),
        }
    }

    fn excuse(&self, setup: &Setup) -> Option<String> {
        setup.large.then(|| "the stand-in leaves large sizes to the mock".into())
    }
}

fn suite(name: &str, driver: Driver, areas: &[&str]) -> Suite {
    let suite = Suite::new(name, driver).ranks(DEVICES).jobs(2);
    let suite = driver.environment().into_iter().fold(suite, |suite, (name, value)| suite.env(name, value));
    areas.iter().fold(suite, |suite, area| suite.filter(*area))
}

fn main() -> ExitCode {
    // These are the areas whose driver calls differ when ranks are processes.
    let shared = ["team", "heap", "signal", "multicast", "dma", "failure"];
    test_main([
        suite("cuda", CUDA_13, &[]),
        suite("cuda-processes", CUDA_13, &shared).processes(true),
        suite("hip6", HIP_6_3, &[]),
        suite("hip6-processes", HIP_6_3, &shared).processes(true),
        suite("hip7", HIP_7_2, &["event", "graph", "kernel", "interop"]),
        // The backend creates SDMA queues only for architectures whose packets it knows.
        suite("hip7-sdma", HIP_7_2, &["hardware_rings", "dma.11"])
            .env("SYMGPU_STANDIN_ARCHITECTURE", "gfx942"),
        suite("hip7-processes", HIP_7_2, &["heap"]).processes(true),
    ])
}
