//! Telling a case that caught a flaw from a broken layer that failed by itself.

use std::path::Path;

use libtest_mimic::{Failed, Trial};
use symgpu_conformance::{Outcome, Suite};

use crate::flaw::*;

pub fn is_caught(suite: &Suite) -> Result<(), Failed> {
    let mut results = suite.cases().into_iter().map(|case| suite.run_case(&case));
    let failed = results.find(|result| result.outcome == Outcome::Failed).ok_or("no case failed")?;
    let reason = failed.reason.unwrap_or_default();
    if is_the_layers_own(&reason) { Err(reason.into()) } else { Ok(()) }
}

/// A crash, a hang or a panic in a layer shows nothing about the case.
fn is_the_layers_own(reason: &str) -> bool {
    // Only the panic's own place counts: a backtrace passes through this folder whoever panicked.
    let panic_here = format!("panicked at {}", Path::new(file!()).with_file_name("").display());
    [" crashed (", "did not end within", &panic_here].iter().any(|words| reason.contains(words))
}

flaws! {
    Panics caught by "memory::zero_lengths_succeed" {
        fn create_stream(&self, _: Ordinal, _: Priority) -> Result<RawStream> {
            panic!("the layer's own bug")
        }
    }
}

const FAILED_CASE_WITH_BACKTRACE: &str = "\
the values differ
output of process 0:
thread 'main' panicked at conformance/src/cases/memory/mod.rs:1:1:
stack backtrace:
   9: <broken::flaw::Flaw as symgpu_conformance::Target>::run
             at ./tests/broken/flaw.rs:1:1
             at ./conformance/tests/broken/flaw.rs:1:1";

pub fn trials() -> Vec<Trial> {
    let panics = Suite::new(FLAWS[0].name, FLAWS[0]).filter(FLAWS[0].caught_by[0]);
    panics.serve_if_worker();
    vec![
        Trial::test("verdict::a_layer_that_panics_is_not_caught", move || {
            let refusal = is_caught(&panics).expect_err("the layer's panic counted as a catch");
            assert!(
                refusal.message().is_some_and(|text| text.contains("the layer's own bug")),
                "{refusal:?}"
            );
            Ok(())
        }),
        Trial::test("verdict::a_backtrace_through_a_layer_is_still_a_catch", || {
            assert!(!is_the_layers_own(FAILED_CASE_WITH_BACKTRACE));
            Ok(())
        }),
    ]
}
