//! The cases of `docs/contract/team.md`.

mod hosts;
pub(super) mod joining;
mod splitting;

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    [hosts::cases(), joining::cases(), splitting::cases()].concat()
}

/// As `on_team!`, for two cases: the second on a team that waits through stream operations.
macro_rules! both_ways {
    ($rule:expr, $body:ident $(, $($option:tt)+)?) => {
        vec![
            on_team!($rule, $body)$(.$($option)+)?,
            Case::on_team($rule, concat!(stringify!($body), "_through_streams"), $body)
                .team_options(|options| options.stream_waits(true))$(.$($option)+)?,
        ]
    };
}

pub(super) use both_ways;

/// Each rank puts a mark into every copy of one buffer, and all must then hold all marks.
pub(super) fn exercise(cx: &Context, team: &Team) -> Verdict {
    let (stream, marks) = (cx.stream_on(team.device())?, team.alloc::<u64>(team.size())?);
    let mark = cx.random::<u64>(1)[0];
    let (expected, mine) = (team.all_gather(mark)?, stream.upload(&[mark])?);
    for peer in 0..team.size() {
        team.put(&stream, &marks.slice(team.rank()..=team.rank())?, &mine, peer)?;
    }
    team.barrier(&stream)?;
    expect_same(&stream.download(&marks)?, &expected)
}

/// Every rank must have got this same error.
#[track_caller]
pub(super) fn same_everywhere(team: &Team, error: Error) -> Verdict<Error> {
    let texts = team.all_gather_bytes(error.cause().as_bytes())?;
    let texts: Vec<_> = texts.iter().map(|text| String::from_utf8_lossy(text)).collect();
    assert!(texts.iter().all(|text| text == error.cause()), "the ranks got different errors: {texts:#?}");
    Ok(error)
}
