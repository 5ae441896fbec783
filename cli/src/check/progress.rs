//! What `symgpu check` prints: a line for each case, and a bar on a terminal.

use std::io::{self, Write};

use indicatif::{ProgressBar, ProgressStyle};
use symgpu_conformance::{CaseResult, Outcome, Report};

pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(cases: usize) -> Self {
        let style = ProgressStyle::with_template("{bar:40} {pos}/{len} cases, {elapsed}");
        Self(ProgressBar::new(cases as u64).with_style(style.expect("the template is valid")))
    }

    pub fn show(&self, result: &CaseResult) {
        let (name, seconds) = (&result.name, result.duration.as_secs_f64());
        let line = match result.outcome {
            Outcome::Passed => match &result.reason {
                Some(note) => format!("passed   {name} ({seconds:.2} s): {note}"),
                None => format!("passed   {name} ({seconds:.2} s)"),
            },
            Outcome::Failed => format!("FAILED   {name} ({seconds:.2} s)"),
            Outcome::Skipped => format!("skipped  {name}: {}", result.reason.as_deref().unwrap_or_default()),
        };
        // If the output is closed, `finish` says so, and the results still reach their file.
        let _ = self.0.suspend(|| writeln!(io::stdout(), "{line}"));
        self.0.inc(1);
    }

    /// Prints why each failed case failed, and then the counts.
    pub fn finish(self, report: &Report) -> io::Result<()> {
        self.0.finish_and_clear();
        let mut output = io::stdout().lock();
        for case in report.cases.iter().filter(|case| case.outcome == Outcome::Failed) {
            writeln!(output, "\n{} breaks rule {}:", case.name, case.rule)?;
            for line in case.reason.iter().flat_map(|reason| reason.lines()) {
                writeln!(output, "    {line}")?;
            }
        }
        writeln!(output, "\n{report}")
    }
}
