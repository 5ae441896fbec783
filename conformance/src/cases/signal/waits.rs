//! Waits and barriers on a stream.

use super::neighbours;
use crate::author::*;
use crate::cases::team::both_ways;

pub(super) fn cases() -> Vec<Case> {
    let mut cases = [
        both_ways!(5, each_comparison_holds_until_it_is_true, ranks(2)),
        both_ways!(6, counters_pass_their_boundaries, ranks(2)),
        both_ways!(7, a_barrier_waits_for_the_slowest_rank),
        both_ways!(7, barriers_keep_their_order_across_streams, ranks(2)),
        both_ways!(8, every_wait_replays_a_hundred_times, ranks(2)),
    ]
    .concat();
    cases.push(
        on_team!(8, gates_replay_a_hundred_times).ranks(2).team_options(|options| options.stream_waits(true)),
    );
    cases.push(on_team!(9, processes_on_one_card_do_not_spin).ranks(2));
    cases
}

/// Each comparison with a value, a word that does not satisfy it, and one that just does.
pub(in crate::cases) const COMPARISONS: [(Compare, u64, u64, u64); 6] = [
    (Compare::Equal, 10, 11, 10),
    (Compare::NotEqual, 10, 10, 9),
    (Compare::Greater, 10, 10, 11),
    (Compare::AtLeast, 10, 9, 10),
    (Compare::Less, 10, 10, 9),
    (Compare::AtMost, 10, 11, 10),
];

fn each_comparison_holds_until_it_is_true(cx: &Context, team: Team) -> Verdict {
    let (stream, signals) = (cx.stream()?, team.zeros::<u64>(1)?);
    let signal = signals.signal(0)?;
    // The second and third base put the values on both sides of zero, and of the sign bit.
    for base in [0, 10u64.wrapping_neg(), (1 << 63) - 10] {
        for (compare, value, unmet, met) in COMPARISONS {
            let set = |word| team.signal(&stream, signal, SignalOp::Set(base.wrapping_add(word)), 0);
            if team.rank() == 0 {
                set(unmet)?;
                stream.synchronize()?;
                team.wait_signal(&stream, signal, compare, base.wrapping_add(value))?;
                let passed = stream.record()?;
                cx.pause();
                assert!(!passed.is_reached()?, "{compare:?} {value} let {unmet} pass, from {base:#x}");
            }
            team.host_barrier()?;
            if team.rank() == 1 {
                set(met)?;
            }
            stream.synchronize()?;
            team.host_barrier()?;
        }
    }
    Ok(())
}

fn counters_pass_their_boundaries(cx: &Context, team: Team) -> Verdict {
    let (stream, peer, large) = (cx.stream()?, 1 - team.rank(), cx.scale(70_000, 8 << 20));
    for start in [(1 << 31) - 3, (1 << 32) - 3, u64::MAX - 2] {
        let (mut signals, inbox) = (team.alloc::<u64>(1)?, team.alloc::<u8>(large)?);
        stream.fill(&mut signals, start)?;
        for (round, len) in (1..).zip([large, 1, 2, 3, 4, 5, large]) {
            let data = |rank: usize| cx.random_for::<u8>(start ^ (2 * round + rank as u64), len);
            let (window, signal) = (inbox.slice(..len)?, signals.signal(0)?);
            let source = stream.upload(&data(team.rank()))?;
            team.barrier(&stream)?;
            team.put_signal(&stream, &window, &source, signal, SignalOp::Add(1), peer)?;
            team.wait_signal(&stream, signal, Compare::AtLeast, start.wrapping_add(round))?;
            expect_same(&stream.download(&window)?, &data(peer))?;
        }
    }
    Ok(())
}

fn a_barrier_waits_for_the_slowest_rank(cx: &Context, team: Team) -> Verdict {
    let (stream, cell, (next, previous)) = (cx.stream()?, team.alloc::<[usize; 2]>(1)?, neighbours(&team));
    for slowest in [0, team.size() - 1] {
        let mark = stream.upload(&[[slowest, team.rank()]])?;
        if team.rank() == slowest {
            team.host_barrier()?;
        }
        team.put(&stream, &cell, &mark, next)?;
        team.barrier(&stream)?;
        if team.rank() != slowest {
            let passed = stream.record()?;
            cx.pause();
            assert!(!passed.is_reached()?, "the barrier let rank {} pass early", team.rank());
            team.host_barrier()?;
        }
        expect_same(&stream.download(&cell)?, &[[slowest, previous]])?;
        team.host_barrier()?;
    }
    Ok(())
}

fn barriers_keep_their_order_across_streams(cx: &Context, team: Team) -> Verdict {
    let (streams, peer) = ([cx.stream()?, cx.stream()?], 1 - team.rank());
    let (cells, mut seen) = (team.alloc::<usize>(20)?, cx.device().alloc::<usize>(20)?);
    let rounds: Vec<_> = (0..20).collect();
    let source = streams[0].upload(&rounds)?;
    streams[0].synchronize()?;
    for round in 0..20 {
        let (stream, cell) = (&streams[(round >> team.rank()) % 2], cells.slice(round..=round)?);
        team.put(stream, &cell, &source.slice(round..=round)?, peer)?;
        team.barrier(stream)?;
        stream.copy(&mut seen.slice_mut(round..=round)?, &cell)?;
    }
    streams[1].synchronize()?;
    expect_same(&streams[0].download(&seen)?, &rounds)
}

/// Replays `exchange` with new input each time, one slow rank, and eager runs in between.
fn replay(
    cx: &Context,
    team: &Team,
    exchange: impl Fn(&Stream, View<'_, u64>, &mut Buffer<u64>) -> Result<()>,
) -> Verdict {
    let stream = cx.stream()?;
    let (mut input, mut output) = (cx.device().alloc::<u64>(1)?, cx.device().alloc::<u64>(1)?);
    let graph = stream.capture(|stream| exchange(stream, input.view(), &mut output))?;
    let mut outputs = stream.alloc::<u64>(104)?;
    let value = |round: usize, rank: usize| cx.random_for::<u64>((2 * round + rank) as u64, 1)[0];
    let inputs = stream.upload(&(0..104).map(|round| value(round, team.rank())).collect::<Vec<_>>())?;
    for round in 0..104 {
        stream.copy(&mut input, &inputs.slice(round..=round)?)?;
        if round % 26 == 13 {
            (team.rank() == round / 26 % 2).then(|| cx.pause());
            exchange(&stream, input.view(), &mut output)?;
        } else {
            stream.replay(&graph)?;
        }
        stream.copy(&mut outputs.slice_mut(round..=round)?, &output)?;
    }
    expect_same(
        &stream.download(&outputs)?,
        &(0..104).map(|round| value(round, 1 - team.rank())).collect::<Vec<_>>(),
    )
}

fn every_wait_replays_a_hundred_times(cx: &Context, team: Team) -> Verdict {
    let (inbox, signals, peer) = (team.alloc::<u64>(1)?, team.zeros::<u64>(1)?, 1 - team.rank());
    let signal = signals.signal(0)?;
    for (compare, value, unmet, met) in COMPARISONS {
        // With one barrier, so that nothing may count on an even number in a graph.
        replay(cx, &team, |stream, input, output| {
            team.signal(stream, signal, SignalOp::Set(unmet), team.rank())?;
            team.barrier(stream)?;
            team.put_signal(stream, &inbox, &input, signal, SignalOp::Set(met), peer)?;
            team.wait_signal(stream, signal, compare, value)?;
            stream.copy(output, &inbox)
        })?;
    }
    Ok(())
}

fn gates_replay_a_hundred_times(cx: &Context, team: Team) -> Verdict {
    let (inbox, peer) = (team.alloc::<u64>(1)?, 1 - team.rank());
    replay(cx, &team, |stream, input, output| {
        team.put(stream, &inbox, &input, peer)?;
        team.flag_post(stream, peer)?;
        team.flag_wait(stream, peer)?;
        stream.copy(output, &inbox)?;
        team.flag_post(stream, peer)?;
        team.flag_wait(stream, peer)
    })
}

fn processes_on_one_card_do_not_spin(cx: &Context, team: Team) -> Verdict {
    let take_turns =
        cx.has_processes() && team.ranks_on_card() == 2 && !cx.device().info().concurrent_processes;
    assert_eq!(team.may_spin(), !take_turns);
    let options = cx.team_options().stream_waits(team.rank() == 1);
    let gather = |bytes: &[u8]| Ok(team.all_gather_bytes(bytes)?.concat());
    assert!(!options.join_with(cx.platform(), team.rank(), 2, gather)?.may_spin());
    Ok(())
}
