//! Suites under `cargo test`.

use std::process::ExitCode;
use std::sync::Arc;

use libtest_mimic::{Arguments, Completion, Trial};
use parking_lot::Mutex;

use crate::{Outcome, Suite};

impl Suite {
    /// The whole `main` of a test with `harness = false`. Skipped cases show as ignored, with their reason.
    pub fn test_main(self) -> ExitCode {
        test_main([self])
    }
}

/// [`Suite::test_main`] for several suites, which have different names.
pub fn test_main(suites: impl IntoIterator<Item = Suite>) -> ExitCode {
    let suites: Vec<_> = suites.into_iter().map(Arc::new).collect();
    suites.iter().for_each(|suite| suite.serve_if_worker());
    let mut arguments = Arguments::from_args();
    arguments.test_threads = arguments.test_threads.or(suites.iter().map(|suite| suite.job_count()).min());

    let current = Arc::new(Mutex::new(None::<Arc<Suite>>));
    let mut trials = Vec::new();
    for suite in &suites {
        for stale in suite.stale_declarations() {
            let name = format!("{}::{}", suite.name(), stale.name);
            trials.push(Trial::test(name, || Err(stale.reason.unwrap_or_default().into())));
        }
        for case in suite.cases() {
            let (suite, current) = (suite.clone(), current.clone());
            trials.push(Trial::ignorable_test(format!("{}::{}", suite.name(), case.name()), move || {
                // Another suite's idle workers would hold on to the device.
                if let Some(last) =
                    current.lock().replace(suite.clone()).filter(|last| last.name() != suite.name())
                {
                    last.stop_workers();
                }
                let result = suite.run_case(&case);
                let reason = result.reason.unwrap_or_default();
                match result.outcome {
                    Outcome::Passed => Ok(Completion::Completed),
                    Outcome::Skipped => Ok(Completion::ignored_with(reason)),
                    Outcome::Failed => Err(format!("rule {}: {reason}", result.rule).into()),
                }
            }));
        }
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}
