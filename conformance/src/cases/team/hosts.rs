//! Teams of threads, and what hosts agree on.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::{exercise, same_everywhere};
use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(1, threads_return_in_rank_order),
        on_team!(1, a_team_of_one_works).ranks(1),
        on_device!(2, a_ranks_error_ends_the_others),
        on_device!(2, a_ranks_panic_ends_the_others),
        on_device!(3, bad_sizes_and_devices_are_refused),
        on_device!(3, more_ranks_than_hardware_queues_are_refused),
        on_device!(3, sixty_four_ranks_meet),
        on_team!(4, hosts_gather_values_and_bytes),
        on_team!(4, one_ranks_error_reaches_all),
        on_team!(5, different_calls_are_named),
    ]
}

fn threads_return_in_rank_order(cx: &Context) -> Verdict {
    let borrowed = [10, 20, 30];
    let places = cx.team_options().threads(cx.platform(), 3, |team| {
        assert!(team.is_one_process() && team.members()[team.rank()].device == team.device().info().uuid);
        Ok((borrowed[team.rank()], team.size(), team.device().ordinal()))
    })?;
    assert_eq!(places, [0, 1, 2].map(|rank| (borrowed[rank], 3, cx.ordinal_of(rank))));
    Ok(())
}

/// Ranks 0 and 2 wait for a signal of a team that is split off, which only the abort can end.
fn while_rank_1_fails(cx: &Context, fail: impl Fn() -> Error + Sync) -> Result<Vec<()>> {
    cx.team_options().threads(cx.platform(), 3, |team| {
        let part = team.split(team.rank() % 2, 0)?;
        let (stream, signals) = (cx.stream_on(team.device())?, part.zeros::<u64>(1)?);
        team.host_barrier()?;
        if team.rank() == 1 {
            return Err(fail());
        }
        let waited = part.wait_signal(&stream, signals.signal(0)?, Compare::Equal, 1);
        let error = waited.and_then(|()| stream.synchronize()).expect_err("nobody sends the signal");
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Aborted, Some(1)), "{error}");
        Err(error)
    })
}

fn a_ranks_error_ends_the_others(cx: &Context) -> Verdict {
    let own = || Error::invalid("out of cheese").during("the test");
    assert_eq!(while_rank_1_fails(cx, own).fails_with(ErrorKind::InvalidArgument)?, own());
    Ok(())
}

fn a_ranks_panic_ends_the_others(cx: &Context) -> Verdict {
    match catch_unwind(AssertUnwindSafe(|| while_rank_1_fails(cx, || resume_unwind(Box::new(17u8))))) {
        Err(payload) => assert_eq!(payload.downcast_ref::<u8>(), Some(&17)),
        Ok(result) => panic!("the panic was swallowed: {:?}", result?),
    }
    Ok(())
}

fn bad_sizes_and_devices_are_refused(cx: &Context) -> Verdict {
    let run = |options: TeamOptions, size| options.threads::<()>(cx.platform(), size, |_| panic!("it ran"));
    run(cx.team_options(), 0).fails_with(ErrorKind::InvalidArgument)?;
    run(cx.team_options(), MAX_RANKS + 1).fails_with(ErrorKind::LimitExceeded)?.mentions(&["65", "64"])?;
    run(cx.team_options(), usize::MAX).fails_with(ErrorKind::LimitExceeded)?;
    run(cx.team_options().devices([]), 2).fails_with(ErrorKind::InvalidArgument)?;
    let one_is_missing = cx.team_options().devices([cx.ordinal_of(0), 999]);
    run(one_is_missing, 2).fails_with(ErrorKind::InvalidArgument)?.mentions(&["rank 1", "device 999"])
}

fn more_ranks_than_hardware_queues_are_refused(cx: &Context) -> Verdict {
    let queues = cx.device().info().hardware_queues as usize;
    if queues >= MAX_RANKS {
        return skip("the device has a hardware queue for every rank of the largest team");
    }
    let crowded = cx.team_options().devices([cx.device().ordinal()]);
    crowded
        .threads(cx.platform(), queues + 1, |_| Ok(()))
        .fails_with(ErrorKind::LimitExceeded)?
        .mentions(&["queues"])?;
    crowded.threads(cx.platform(), 2, |team| team.host_barrier())?;
    Ok(())
}

fn sixty_four_ranks_meet(cx: &Context) -> Verdict {
    let on_first_gpu = (0..MAX_RANKS).filter(|&rank| cx.ordinal_of(rank) == cx.ordinal_of(0)).count();
    if on_first_gpu > cx.device().info().hardware_queues as usize {
        return skip("the devices have too few hardware queues for 64 threads");
    }
    cx.team_options().threads(cx.platform(), MAX_RANKS, |team| {
        let (stream, cell) = (cx.stream_on(team.device())?, team.alloc::<usize>(1)?);
        team.put(&stream, &cell, &stream.upload(&[team.rank()])?, MAX_RANKS - 1 - team.rank())?;
        team.barrier(&stream)?;
        assert_eq!(stream.download(&cell)?, [MAX_RANKS - 1 - team.rank()]);
        Ok(())
    })?;
    Ok(())
}

fn hosts_gather_values_and_bytes(cx: &Context, team: Team) -> Verdict {
    for round in 0..cx.scale(10, 200) {
        let expected: Vec<_> = (0..team.size()).map(|rank| [rank, round]).collect();
        assert_eq!(team.all_gather([team.rank(), round])?, expected);
    }
    let bytes_of = |rank: usize| cx.random_for::<u8>(rank as u64, [0, 10_001, 3, 4032, 4033][rank % 5]);
    assert!(
        team.all_gather_bytes(&bytes_of(team.rank()))? == (0..team.size()).map(bytes_of).collect::<Vec<_>>()
    );
    let oversized = vec![0; if team.rank() == 1 { 17 << 20 } else { 1 }];
    team.all_gather_bytes(&oversized).fails_with(ErrorKind::LimitExceeded)?.mentions(&["rank 1"])
}

fn one_ranks_error_reaches_all(_: &Context, team: Team) -> Verdict {
    let outcome = if team.rank() == 0 { Ok(()) } else { Err(Error::new(ErrorKind::Busy, "é".repeat(5000))) };
    let error = same_everywhere(&team, team.agree(outcome).fails_with(ErrorKind::Busy)?)?;
    assert_eq!((error.rank(), team.agree(Ok(team.rank()))?), (Some(1), team.rank()));
    error.mentions(&["rank 1", "ééé"])
}

fn different_calls_are_named(cx: &Context, team: Team) -> Verdict {
    let odd = team.rank() == 1;
    let called = if odd { team.host_barrier() } else { team.alloc::<f32>(4).map(drop) };
    let error = same_everywhere(&team, called.fails_with(ErrorKind::Mismatch)?)?;
    error.mentions(&["Team::host_barrier on rank 1", "Team::alloc"])?;
    let gathered = if odd { team.all_gather(1u32).map(drop) } else { team.all_gather(1f32).map(drop) };
    gathered.fails_with(ErrorKind::Mismatch)?.mentions(&["u32 (4 bytes) on rank 1", "f32"])?;
    exercise(cx, &team)
}

fn a_team_of_one_works(cx: &Context, team: Team) -> Verdict {
    assert_eq!((team.rank(), team.size(), team.ranks_on_card()), (0, 1, 1));
    exercise(cx, &team)
}
