//! What happens to a rank's process: it is stopped, forks, exits, or never asks for its team's failure.

use std::io::Read;
use std::os::fd::{AsFd, AsRawFd};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use super::await_failure;
use crate::author::*;
use crate::cases::team::{both_ways, exercise};

pub(super) fn cases() -> Vec<Case> {
    let mut cases = [
        both_ways!(4, a_wait_for_a_signal_ends_when_all_others_have_left, ranks(3).processes()),
        both_ways!(8, stopped_time_does_not_count, ranks(3).processes()),
        both_ways!(10, a_put_that_is_queued_at_exit_arrives, ranks(2).processes().unchecked()),
    ]
    .concat();
    cases.extend([
        on_team!(9, a_forked_child_leaves_the_team_alone).ranks(2).processes(),
        on_team!(9, a_forked_child_hides_no_death).ranks(2).processes().destructive(),
        on_team!(10, work_that_cannot_finish_at_exit_fails_the_team).ranks(3).processes().unchecked(),
        on_team!(11, a_failure_that_no_call_reports_is_printed_once).ranks(2).processes(),
    ]);
    cases
}

/// `NotEqual` waits in a kernel even where the other comparisons wait through stream operations.
const BOTH_KINDS_OF_WAIT: [(Compare, u64); 2] = [(Compare::AtLeast, 1), (Compare::NotEqual, 0)];

fn a_wait_for_a_signal_ends_when_all_others_have_left(cx: &Context, team: Team) -> Verdict {
    for (compare, value) in BOTH_KINDS_OF_WAIT {
        let (stream, part) = (cx.stream()?, team.split(0, 0)?);
        let signals = part.zeros::<u64>(2)?;
        if team.rank() == 0 {
            // One peer is enough to keep the first wait going.
            part.wait_signal(&stream, signals.signal(0)?, compare, value)?;
            stream.synchronize()?;
            part.wait_signal(&stream, signals.signal(1)?, compare, value)?;
            stream.synchronize().fails_with(ErrorKind::PeerLost)?.mentions(&["every other rank has left"])?;
        } else if team.rank() == 1 {
            cx.platform().sleep(Duration::from_millis(1300));
            part.signal(&stream, signals.signal(0)?, SignalOp::Set(1), 0)?;
            stream.synchronize()?;
        }
    }
    Ok(team.host_barrier()?)
}

/// Rank 2 stops the other two for longer than their timeout, while rank 0 waits for rank 1 in three ways at once.
fn stopped_time_does_not_count(cx: &Context, team: Team) -> Verdict {
    if team.spans_machines() {
        return skip("it signals the other ranks' processes, which are on other machines");
    }
    let timeout = Duration::from_secs(2);
    let Some(pair) = team.subset((team.rank() < 2).then_some(0))? else {
        let signal_both = |signal| {
            for member in &team.members()[..2] {
                let process = Pid::from_raw(member.process as i32).expect("a process id is positive");
                kill_process(process, signal).expect("a rank can signal its siblings");
            }
        };
        team.host_barrier()?;
        cx.platform().sleep(Duration::from_millis(200));
        signal_both(Signal::STOP);
        cx.platform().sleep(timeout + Duration::from_millis(500));
        signal_both(Signal::CONT);
        return Ok(team.host_barrier()?);
    };
    let (streams, signals) = ([cx.stream()?, cx.stream()?], pair.zeros::<u64>(1)?);
    team.host_barrier()?;
    pair.set_timeout(timeout);
    if team.rank() == 0 {
        for (stream, (compare, value)) in streams.iter().zip(BOTH_KINDS_OF_WAIT) {
            pair.wait_signal(stream, signals.signal(0)?, compare, value)?;
        }
    } else {
        cx.platform().sleep(Duration::from_millis(600));
        pair.signal(&streams[0], signals.signal(0)?, SignalOp::Set(1), 0)?;
    }
    pair.host_barrier()?;
    streams.iter().try_for_each(Stream::synchronize)?;
    Ok(team.host_barrier()?)
}

/// Runs `body` in a forked child, which exits with 0 if that returns `true`.
fn fork(body: impl FnOnce() -> bool) -> Pid {
    // SAFETY: the bodies take no lock but the allocator's, which the C library resets, and the child never returns.
    unsafe {
        match libc::fork() {
            0 => libc::_exit((!body()).into()),
            child => Pid::from_raw(child.max(0)).expect("the fork should work"),
        }
    }
}

fn a_forked_child_leaves_the_team_alone(cx: &Context, team: Team) -> Verdict {
    let mut part = Some(team.split(0, 0)?);
    let child = fork(|| {
        part.take()
            .is_some_and(|part| part.check().is_err_and(|error| error.kind() == ErrorKind::InvalidState))
    });
    let status = waitpid(Some(child), WaitOptions::empty()).expect("it is this process's child");
    assert_eq!(status.and_then(|(_, status)| status.exit_status()), Some(0), "the child could use the team");
    exercise(cx, &part.expect("only the child took it"))?;
    Ok(team.host_barrier()?)
}

fn a_forked_child_hides_no_death(cx: &Context, team: Team) -> Verdict {
    let lifetime = Duration::from_secs(6);
    team.host_barrier()?;
    if team.rank() == 1 {
        fork(|| {
            std::thread::sleep(lifetime);
            true
        });
        cx.die();
    }
    team.set_timeout(lifetime / 2);
    team.host_barrier().fails_with(ErrorKind::PeerLost)?.mentions(&["rank 1"])
}

/// Queues a put to rank 1 behind a wait for a signal, and exits.
fn exit_with_a_put_queued(
    cx: &Context,
    team: Team,
    inbox: SymmetricBuffer<u32>,
    signals: SymmetricBuffer<u64>,
) -> Verdict {
    let stream = cx.stream()?;
    let message = stream.upload(&[7; 4])?;
    team.wait_signal(&stream, signals.signal(0)?, Compare::AtLeast, 1)?;
    team.put_signal(&stream, &inbox, &message, signals.signal(1)?, SignalOp::Add(1), 1)?;
    drop((message, stream, inbox, signals, team));
    cx.exit()
}

fn a_put_that_is_queued_at_exit_arrives(cx: &Context, team: Team) -> Verdict {
    let (stream, inbox, signals) = (cx.stream()?, team.zeros::<u32>(4)?, team.zeros::<u64>(2)?);
    if team.rank() == 0 {
        return exit_with_a_put_queued(cx, team, inbox, signals);
    }
    cx.platform().sleep(Duration::from_secs(1));
    team.signal(&stream, signals.signal(0)?, SignalOp::Add(1), 0)?;
    team.wait_signal(&stream, signals.signal(1)?, Compare::AtLeast, 1)?;
    expect_same(&stream.download(&inbox)?, &[7; 4])
}

fn work_that_cannot_finish_at_exit_fails_the_team(cx: &Context, team: Team) -> Verdict {
    let (inbox, signals) = (team.zeros::<u32>(4)?, team.zeros::<u64>(2)?);
    if team.rank() == 0 {
        return exit_with_a_put_queued(cx, team, inbox, signals);
    }
    await_failure(&team)?.mentions(&["rank 0 exited", "still queued"])
}

fn a_failure_that_no_call_reports_is_printed_once(cx: &Context, team: Team) -> Verdict {
    let redirect = |to: std::os::fd::BorrowedFd<'_>| {
        // SAFETY: standard error stays open, and only changes what it refers to.
        assert_eq!(unsafe { libc::dup2(to.as_raw_fd(), libc::STDERR_FILENO) }, libc::STDERR_FILENO);
    };
    let (mut reader, writer) = std::io::pipe().expect("a pipe should open");
    let original = std::io::stderr().as_fd().try_clone_to_owned().expect("standard error is open");
    let part = team.split(0, 0)?;
    redirect(writer.as_fd());
    if team.rank() == 1 {
        part.abort("out of cheese");
    }
    cx.platform().sleep(Duration::from_millis(2500));
    redirect(original.as_fd());
    let (mut printed, ()) = (String::new(), drop(writer));
    reader.read_to_string(&mut printed).expect("the pipe has text");
    // The rank that aborts knows of the failure.
    assert_eq!(printed.matches("out of cheese").count(), 1 - team.rank(), "{printed}");
    Ok(team.host_barrier()?)
}
