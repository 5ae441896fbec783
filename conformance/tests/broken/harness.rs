//! Targets that hang, crash or lie, which the harness must survive and report.

use std::time::Duration;

use libtest_mimic::Trial;
use symgpu_conformance::{Job, OnMock, Outcome, Setup, Suite, Target};
use symgpu_hal::{Error, Result};

const CASE: &str = "memory::zero_lengths_succeed";
const DESTRUCTIVE_CASE: &str = "device::no_work_runs_after_a_fault";
const TEAM_CASE: &str = "program::soak";

/// Does something else with the cases that it picks, and runs the others on the mock.
struct Odd(fn(&Setup) -> bool, fn(&Setup, Job) -> Result<()>);

impl Target for Odd {
    fn run(&self, setup: &Setup, job: Job) -> Result<()> {
        if (self.0)(setup) { (self.1)(setup, job) } else { OnMock::new().run(setup, job) }
    }
}

/// Each result must have this outcome, and a reason with these words.
fn trial(suite: Suite, expected: &'static [(Outcome, &'static str)]) -> Trial {
    suite.serve_if_worker();
    Trial::test(format!("harness::{}", suite.name()), move || {
        let report = suite.run(|_| ());
        let as_expected = report.cases.iter().zip(expected).all(|(case, (outcome, words))| {
            case.outcome == *outcome && case.reason.as_deref().unwrap_or_default().contains(words)
        });
        if as_expected && report.cases.len() == expected.len() {
            Ok(())
        } else {
            Err(format!("{report:#?}").into())
        }
    })
}

pub fn trials() -> Vec<Trial> {
    use Outcome::{Failed, Passed, Skipped};

    // The first case meets the odd behaviour, and the second must not notice.
    let then_another = |name, odd| {
        Suite::new(name, Odd(|setup| setup.destructive, odd)).filter(DESTRUCTIVE_CASE).filter(CASE)
    };
    let only = |name, odd| Suite::new(name, Odd(|_| true, odd)).filter(CASE);
    let hang = |_: &Setup, _| loop {
        std::thread::park();
    };
    let crash = |_: &Setup, _| {
        println!("last words");
        std::process::exit(3)
    };
    let poison = |setup: &Setup, job| {
        static POISONED: std::sync::Once = std::sync::Once::new();
        assert!(!POISONED.is_completed(), "a worker was used after a destructive case");
        if setup.destructive {
            POISONED.call_once(|| ());
        }
        OnMock::new().run(setup, job)
    };
    let refuse = |_: &Setup, _| Err(Error::invalid("no driver"));
    vec![
        trial(
            then_another("a_hang_ends", hang).deadline(Duration::from_secs(3)),
            &[(Failed, "within 3s"), (Passed, "")],
        ),
        trial(then_another("a_crash_gives_its_status", crash), &[(Failed, "exit status: 3"), (Passed, "")]),
        trial(then_another("a_crash_gives_its_output", crash), &[(Failed, "last words"), (Passed, "")]),
        trial(
            then_another("a_panic_fails", |_, _| panic!("on purpose")),
            &[(Failed, "on purpose"), (Passed, "")],
        ),
        trial(
            only("a_poisoned_worker_is_replaced", poison).filter(DESTRUCTIVE_CASE),
            &[(Passed, ""), (Passed, "")],
        ),
        trial(
            Suite::new("a_crashed_rank_is_reported", Odd(|setup| setup.processes, crash))
                .processes(true)
                .filter(CASE)
                .filter(TEAM_CASE),
            &[(Passed, ""), (Failed, "crashed")],
        ),
        trial(only("a_case_that_never_ran_is_no_pass", |_, _| Ok(())), &[(Failed, "did not run")]),
        trial(only("a_target_that_cannot_open_fails", refuse), &[(Failed, "no driver")]),
        trial(
            only("a_known_failure_is_a_skip", refuse).known_failure(CASE, "a bug"),
            &[(Skipped, "known failure: a bug")],
        ),
        trial(
            Suite::new("an_unexpected_pass_fails", OnMock::new()).filter(CASE).known_failure(CASE, "a bug"),
            &[(Failed, "declared to fail (a bug)")],
        ),
        trial(
            Suite::new("large_cases_are_skipped", OnMock::new()).filter("memory.14"),
            &[(Skipped, "2 GiB"); 2],
        ),
        trial(
            Suite::new("a_known_failure_must_name_a_case", OnMock::new())
                .filter(CASE)
                .known_failure("typo", "a bug"),
            &[(Passed, ""), (Failed, "no case has this name")],
        ),
    ]
}
