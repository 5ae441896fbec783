//! What came of the cases.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

/// How a case ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// It ran, and the rule held.
    Passed,
    /// The rule did not hold, or the case hung or crashed.
    Failed,
    /// It could not run here, or failed as the backend declared that it would.
    Skipped,
}

/// What came of one case.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CaseResult {
    /// The case's name.
    pub name: String,
    /// The rule that it checks.
    pub rule: String,
    /// How it ended.
    pub outcome: Outcome,
    /// Why it failed or was skipped. A pass may say what it measured.
    pub reason: Option<String>,
    /// The real time that it took.
    #[serde(skip)]
    pub duration: Duration,
}

/// What came of a suite. It prints as `N passed, N failed, N skipped`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The suite's name.
    pub backend: String,
    /// Every case that was chosen, in the order of [`cases`](crate::cases).
    pub cases: Vec<CaseResult>,
}

impl Report {
    /// How many cases ended this way.
    pub fn count(&self, outcome: Outcome) -> usize {
        self.cases.iter().filter(|case| case.outcome == outcome).count()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [passed, failed, skipped] =
            [Outcome::Passed, Outcome::Failed, Outcome::Skipped].map(|outcome| self.count(outcome));
        write!(f, "{passed} passed, {failed} failed, {skipped} skipped")
    }
}
