use std::process::ExitCode;

use symgpu_conformance::Suite;

fn main() -> ExitCode {
    Suite::new("minimal", || Ok(symgpu_minimal::platform())).test_main()
}
