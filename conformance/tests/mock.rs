//! The whole suite on the mock: with a device for each rank, with one for all, and with ranks as processes.

use std::process::ExitCode;

use symgpu_conformance::{OnMock, Suite};

fn main() -> ExitCode {
    let suite = |name| Suite::new(name, OnMock::new()).jobs(2);
    symgpu_conformance::test_main([
        suite("own"),
        suite("shared").devices([0]).teams_only(true),
        suite("processes").processes(true).teams_only(true),
    ])
}
