//! The README's mock test, and the report that it shows.
#![cfg(feature = "mock")]

use symgpu::prelude::*;
use symgpu::{ErrorKind, Mock, Result, Team};

fn pass_to_next(team: Team, barrier: bool) -> Result<()> {
    let stream = team.device().stream()?;
    let inbox = team.zeros::<u32>(4)?.labelled("inbox");
    team.put(&stream, &inbox, &stream.upload(&[7; 4])?, 1 - team.rank())?;
    if barrier {
        team.barrier(&stream)?;
    }
    assert_eq!(stream.download(&inbox)?.len(), 4);
    Ok(())
}

#[test]
fn the_missing_barrier_is_reported_as_the_readme_shows() -> Result<()> {
    let error = Mock::new().ranks(2).explore(50, |team| pass_to_next(team, false)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::CheckFailed);
    let (report, readme) = (error.to_string(), include_str!("../README.md"));
    // Which access comes first depends on the schedule.
    let steady = report.lines().filter(|line| line.starts_with("race on") || line.contains("help:"));
    assert_eq!(steady.filter(|line| readme.contains(line)).count(), 2, "{report}");
    for words in ["tests/readme.rs:10", "tests/readme.rs:14", "SYMGPU_SEED="] {
        assert!(report.contains(words) && readme.contains(words), "{report}");
    }
    Mock::new().ranks(2).explore(10, |team| pass_to_next(team, true))
}
