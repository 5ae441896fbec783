//! The cases of `docs/contract/failure.md`.

mod pinned;
mod processes;

use super::signal::waits::COMPARISONS;
use super::team::joining::{expect_released, resource_counts};
use super::team::{both_ways, exercise};
use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    let mut cases = [
        both_ways!(1, every_wait_times_out, ranks(2).expects_timeouts()),
        both_ways!(1, a_timeout_names_the_absent_rank, ranks(3).expects_timeouts()),
        both_ways!(1, slow_progress_is_no_timeout, ranks(2).expects_timeouts()),
        both_ways!(2, every_wait_sees_an_abort, ranks(2)),
        both_ways!(2, an_abort_drains_a_long_queue, ranks(3)),
        both_ways!(3, a_late_rank_fails_too, ranks(2).expects_timeouts()),
        both_ways!(4, a_rank_that_left_is_named_when_needed, ranks(3)),
        both_ways!(5, a_killed_rank_is_named_within_a_second, ranks(3).processes().destructive()),
        both_ways!(7, a_replay_follows_the_current_timeout, ranks(2).expects_timeouts()),
        both_ways!(12, a_wait_can_have_its_own_timeout, ranks(2).expects_timeouts()),
        pinned::cases(),
        processes::cases(),
    ]
    .concat();
    cases.extend([
        on_team!(3, the_first_error_is_kept).ranks(3),
        on_team!(3, other_teams_go_on).ranks(2),
        on_team!(4, a_rank_may_finish_first).ranks(2),
        on_team!(5, a_rank_is_killed_while_hosts_agree).ranks(3).processes().destructive(),
        on_team!(6, survivors_go_on_without_a_silent_rank).ranks(3).expects_timeouts(),
    ]);
    cases
}

const SHORT: Duration = Duration::from_millis(60);

/// Keeps a rank in the team, doing nothing, until the team fails.
fn await_failure(team: &Team) -> Verdict<Error> {
    Ok(team.platform().wait_for(&"the team to fail", TIMEOUT, || Ok(team.check().err()))?)
}

type Waiting = Box<dyn Fn(&Team, &Stream, &mut SymmetricBuffer<u64>) -> Result<()>>;

/// Each way in which rank 0 can wait for a rank 1 that does nothing.
fn waits(team: &Team) -> Vec<Waiting> {
    let mut waits: Vec<Waiting> = vec![
        Box::new(|team, _, _| team.host_barrier()),
        Box::new(|team, stream, _| team.barrier(stream)),
        Box::new(|team, stream, _| stream.replay(&stream.capture(|stream| team.barrier(stream))?)),
    ];
    for (compare, value, unmet, _) in COMPARISONS {
        waits.push(Box::new(move |team, stream, signals| {
            stream.fill(signals, unmet)?;
            team.wait_signal(stream, signals.signal(0)?, compare, value)
        }));
    }
    if !team.may_spin() {
        waits.push(Box::new(|team, stream, _| team.flag_wait(stream, 1)));
        waits.push(Box::new(|team, stream, _| {
            team.flag_post(stream, 1).and_then(|()| team.flag_post(stream, 1))
        }));
    }
    waits
}

/// The stream must have got past its wait, and work again now that the team is dropped.
fn expect_usable(cx: &Context, stream: &Stream) -> Verdict {
    let values = cx.random::<u32>(10);
    expect_same(&stream.download(&stream.upload(&values)?)?, &values)
}

fn end_each_wait(cx: &Context, team: &Team, kind: ErrorKind) -> Verdict {
    let stream = cx.stream()?;
    for wait in waits(team) {
        let part = team.split(0, 0)?;
        let mut signals = part.zeros::<u64>(1)?;
        if team.rank() == 0 {
            part.set_timeout(if kind == ErrorKind::Timeout { SHORT } else { TIMEOUT });
            wait(&part, &stream, &mut signals).and_then(|()| stream.synchronize()).fails_with(kind)?;
        } else {
            if kind == ErrorKind::Aborted {
                cx.pause();
                part.abort("enough");
            }
            assert_eq!(await_failure(&part)?.kind(), kind);
        }
        drop(part);
        expect_usable(cx, &stream)?;
    }
    Ok(())
}

fn every_wait_times_out(cx: &Context, team: Team) -> Verdict {
    end_each_wait(cx, &team, ErrorKind::Timeout)
}

fn every_wait_sees_an_abort(cx: &Context, team: Team) -> Verdict {
    end_each_wait(cx, &team, ErrorKind::Aborted)
}

fn a_timeout_names_the_absent_rank(cx: &Context, team: Team) -> Verdict {
    for on_host in [true, false] {
        let (stream, part) = (cx.stream()?, team.split(0, 0)?);
        part.set_timeout(Duration::from_millis(1200));
        let error = match (team.rank(), on_host) {
            (2, _) => await_failure(&part)?,
            (_, true) => part.alloc::<u8>(1).fails_with(ErrorKind::Timeout)?,
            (_, false) => {
                part.barrier(&stream).and_then(|()| stream.synchronize()).fails_with(ErrorKind::Timeout)?
            }
        };
        assert_eq!(error.rank(), Some(2), "{error}");
        error.mentions(&["rank 2"])?;
    }
    Ok(())
}

fn slow_progress_is_no_timeout(cx: &Context, team: Team) -> Verdict {
    let (stream, step) = (cx.stream()?, Duration::from_millis(100));
    team.host_barrier()?;
    team.set_timeout(15 * step);
    let graph = stream.capture(|stream| team.barrier(stream))?;
    for _ in 0..20 {
        if team.rank() == 1 {
            cx.platform().sleep(step);
        }
        stream.replay(&graph)?;
    }
    Ok(stream.synchronize()?)
}

fn a_replay_follows_the_current_timeout(cx: &Context, team: Team) -> Verdict {
    let (stream, part) = (cx.stream()?, team.split(0, 0)?);
    let capture_with = |timeout| {
        part.set_timeout(timeout);
        stream.capture(|stream| part.barrier(stream))
    };
    let (hasty, patient) = (capture_with(SHORT)?, capture_with(100 * TIMEOUT)?);
    if team.rank() == 1 {
        cx.platform().sleep(8 * SHORT);
    }
    stream.replay(&hasty)?;
    stream.synchronize()?;
    team.host_barrier()?;
    if team.rank() == 0 {
        part.set_timeout(SHORT);
        stream.replay(&patient)?;
    }
    assert_eq!(await_failure(&part)?.kind(), ErrorKind::Timeout);
    Ok(())
}

pub(super) fn a_wait_can_have_its_own_timeout(cx: &Context, team: Team) -> Verdict {
    let (stream, part) = (cx.stream()?, team.split(0, 0)?);
    let (communicator, mut values) = (Communicator::new(&part)?, stream.upload(&[team.rank() as u32; 4])?);
    let last = team.size() - 1;
    // Rank 0 waits with no timeout for much longer than the team's.
    if team.rank() == 0 {
        part.set_timeout(SHORT);
        part.with_timeout(Duration::MAX, || communicator.receive(&stream, &mut values, last))?;
        expect_same(&stream.download(&values)?, &[last as u32; 4])?;
        assert_eq!(part.timeout(), SHORT);
        part.set_timeout(100 * TIMEOUT);
    } else if team.rank() == last {
        cx.platform().sleep(8 * SHORT);
        communicator.send(&stream, &values, 0)?;
        stream.synchronize()?;
    }
    team.host_barrier()?;
    // A graph keeps a timeout that is much shorter than the team's.
    if team.rank() == 0 {
        let receive = |stream: &Stream| communicator.receive(stream, &mut values, last);
        stream.replay(&part.with_timeout(SHORT, || stream.capture(receive))?)?;
    }
    assert_eq!(await_failure(&part)?.kind(), ErrorKind::Timeout);
    Ok(())
}

fn an_abort_drains_a_long_queue(cx: &Context, team: Team) -> Verdict {
    let (stream, signals) = (cx.stream()?, team.zeros::<u64>(1)?);
    for round in (1..=cx.scale(10, 50)).filter(|_| team.rank() != 2) {
        team.barrier(&stream)?;
        team.wait_signal(&stream, signals.signal(0)?, Compare::Equal, round)?;
    }
    team.host_barrier()?;
    if team.rank() == 2 {
        team.abort("enough");
        return Ok(());
    }
    stream.synchronize().fails_with(ErrorKind::Aborted)?.mentions(&["rank 2", "enough"])?;
    drop(team);
    expect_usable(cx, &stream)
}

fn a_late_rank_fails_too(cx: &Context, team: Team) -> Verdict {
    let (stream, communicator) = (cx.stream()?, Communicator::new(&team)?);
    let mut values = stream.upload(&[1.0f32; 8])?;
    team.host_barrier()?;
    team.set_timeout(SHORT);
    if team.rank() == 0 {
        communicator.all_reduce_in_place(&stream, &mut values, Reduce::Sum)?;
        stream.download(&values).fails_with(ErrorKind::Timeout)?.mentions(&["rank 1"])?;
    } else {
        await_failure(&team)?;
    }
    communicator.all_reduce_in_place(&stream, &mut values, Reduce::Sum).fails_with(ErrorKind::Timeout)?;
    team.barrier(&stream).fails_with(ErrorKind::Timeout)?;
    team.alloc::<u8>(1).fails_with(ErrorKind::Timeout)?;
    drop((communicator, team));
    expect_usable(cx, &stream)
}

fn the_first_error_is_kept(cx: &Context, team: Team) -> Verdict {
    let (stream, part) = (cx.stream()?, team.split(0, 0)?);
    let (cell, source) = (part.alloc::<u8>(1)?, stream.upload(&[1])?);
    part.abort(format!("reason {} \"\u{1}{}", team.rank(), "é".repeat(9000)));
    let first = part.check().fails_with(ErrorKind::Aborted)?;
    let culprit = first.rank().expect("an abort names its rank");
    assert_eq!(team.all_gather(culprit)?, [culprit; 3]);
    part.abort("a later reason");
    let later = part.put(&stream, &cell, &source, 0).fails_with(ErrorKind::Aborted)?;
    assert_eq!(later.cause(), first.cause());
    later.mentions(&[&format!("rank {culprit} aborted the team: reason {culprit} \"")])
}

fn other_teams_go_on(cx: &Context, team: Team) -> Verdict {
    let (child, sibling) = (team.split(0, 0)?, team.split(0, 0)?);
    sibling.abort("enough");
    exercise(cx, &team)?;
    child.host_barrier()?;
    team.abort("enough");
    exercise(cx, &child)
}

fn a_rank_may_finish_first(cx: &Context, team: Team) -> Verdict {
    let (stream, part) = (cx.stream()?, team.split(0, 0)?);
    let (cell, signals) = (part.alloc::<u32>(1)?, part.zeros::<u64>(1)?);
    if team.rank() == 1 {
        // It drops all while its part of the barrier is still held up.
        let (source, hold) = (stream.upload(&[7])?, Hold::new(&stream)?);
        part.put_signal(&stream, &cell, &source, signals.signal(0)?, SignalOp::Set(1), 0)?;
        part.barrier(&stream)?;
        drop((cell, signals, part));
        cx.platform().sleep(SHORT);
        hold.release();
        stream.synchronize()?;
        return Ok(team.host_barrier()?);
    }
    part.barrier(&stream)?;
    team.host_barrier()?;
    cx.platform().sleep(SHORT);
    part.wait_signal(&stream, signals.signal(0)?, Compare::Equal, 1)?;
    expect_same(&stream.download(&cell)?, &[7])?;
    Ok(part.check()?)
}

fn a_rank_that_left_is_named_when_needed(cx: &Context, team: Team) -> Verdict {
    for on_host in [true, false] {
        let (stream, part) = (cx.stream()?, team.split(0, 0)?);
        if team.rank() != 1 {
            let met = if on_host { part.host_barrier() } else { part.barrier(&stream) };
            let error = met.and_then(|()| stream.synchronize()).fails_with(ErrorKind::PeerLost)?;
            error.mentions(&["rank 1 dropped the team"])?;
        }
    }
    Ok(())
}

/// Kills rank 1 while the others are in `work`, and expects them to recover.
fn outlive_rank_1(cx: &Context, team: Team, work: impl FnOnce() -> Result<()>) -> Verdict {
    let delay = Duration::from_millis(100);
    team.host_barrier()?;
    let start = cx.platform().now();
    if team.rank() == 1 {
        cx.platform().sleep(delay);
        cx.die();
    }
    let error = work().fails_with(ErrorKind::PeerLost)?;
    let waited = cx.platform().now() - start;
    // A simulator competes with the watchdog for the processor.
    assert!(waited < delay + Duration::from_secs(cx.scale(5, 1)), "it took {waited:?} to notice");
    assert_eq!(error.rank(), Some(1));
    error.mentions(&["rank 1"])?;

    let rest = team.survivors()?;
    assert_eq!((rest.size(), rest.translate_rank(1, &team)?), (2, Some(2)));
    exercise(cx, &rest)?;
    Ok(rest.host_barrier()?)
}

fn a_killed_rank_is_named_within_a_second(cx: &Context, team: Team) -> Verdict {
    let (communicator, mut values) = (Communicator::new(&team)?, team.zeros::<f32>(cx.scale(8, 1 << 20))?);
    // The first one may have to prepare its kernel, which is not what is timed.
    let stream = cx.stream()?;
    communicator.all_reduce_in_place(&stream, &mut values, Reduce::Sum)?;
    stream.synchronize()?;
    outlive_rank_1(cx, team, || {
        communicator.all_reduce_in_place(&stream, &mut values, Reduce::Sum)?;
        stream.synchronize()
    })?;
    drop(communicator);
    expect_usable(cx, &stream)
}

fn a_rank_is_killed_while_hosts_agree(cx: &Context, team: Team) -> Verdict {
    exercise(cx, &team)?;
    let [descriptors, ..] = resource_counts();
    let handle = team.clone();
    outlive_rank_1(cx, team, move || handle.alloc::<u8>(1 << 20).map(drop))?;
    // The team's two sockets are gone too.
    expect_released(cx, [descriptors - 2, 0, 0])
}

fn survivors_go_on_without_a_silent_rank(cx: &Context, team: Team) -> Verdict {
    let part = team.split(0, 0)?;
    part.abort("enough");
    part.set_timeout(Duration::from_secs(2));
    if team.rank() != 0 {
        let rest = part.survivors()?;
        rest.set_timeout(TIMEOUT);
        assert_eq!(rest.all_gather(team.rank())?, [1, 2]);
        exercise(cx, &rest)?;
    }
    team.host_barrier()?;
    if team.rank() == 0 {
        part.survivors().fails_with(ErrorKind::Timeout)?.mentions(&["rank 0", "too late"])?;
    }
    Ok(())
}
