//! Proves that the suite can fail.
//!
//! Each broken backend is a thin layer over the mock with one flaw, and names the rules whose cases must catch
//! it. The mock's own checker is off, so a case has only what it observes.

#[macro_use]
mod flaw;

mod devices;
mod events;
mod graphs;
mod harness;
mod kernels;
mod libraries;
mod memory;
mod streams;
mod teams;
mod verdict;

use std::process::ExitCode;
use std::sync::Arc;

use libtest_mimic::{Arguments, Failed, Trial};
use symgpu_conformance::{Outcome, Suite};

use self::flaw::Flaw;
use self::verdict::is_caught;

fn main() -> ExitCode {
    let flaws = [
        devices::FLAWS,
        memory::FLAWS,
        streams::FLAWS,
        events::FLAWS,
        graphs::FLAWS,
        kernels::FLAWS,
        teams::FLAWS,
        libraries::FLAWS,
    ]
    .concat();
    let mut trials = harness::trials();
    trials.extend(verdict::trials());
    for flaw in &flaws {
        for &rule in flaw.caught_by {
            let suite = Suite::new(format!("{} by {rule}", flaw.name), *flaw).filter(rule).large(true);
            suite.serve_if_worker();
            let name = format!("{}::is_caught_by::{rule}", flaw.name);
            trials.push(Trial::test(name, move || is_caught(&suite)));
        }
    }

    // Without this, a fault of the rig would look like a catch.
    let rules = flaws.iter().flat_map(|flaw| flaw.caught_by);
    let control = rules.fold(Suite::new("sound", Flaw::NONE), |suite, rule| suite.filter(*rule));
    control.serve_if_worker();
    let control = Arc::new(control.jobs(2));
    trials.insert(0, Trial::test("a_layer_with_no_flaw_passes", move || passes(&control)));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn passes(suite: &Suite) -> Result<(), Failed> {
    let report = suite.run(|_| ());
    let failed: Vec<_> = report.cases.iter().filter(|case| case.outcome == Outcome::Failed).collect();
    if failed.is_empty() { Ok(()) } else { Err(format!("{failed:#?}").into()) }
}
