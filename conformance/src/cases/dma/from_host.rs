//! The table, and the host's calls.

use super::{meet, neighbours, table};
use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(1, the_probe_succeeds),
        on_team!(1, the_table_describes_itself_and_takes_no_heap),
        on_team!(1, a_team_that_rests_on_a_gather_has_queues),
        on_team!(2, puts_and_gets_reach_every_peer_on_every_channel),
        on_team!(2, the_local_side_may_be_pinned_or_empty),
        on_team!(3, a_queue_keeps_its_order),
        on_team!(3, events_order_queues_against_streams),
        on_team!(3, queues_can_be_captured),
        on_team!(4, a_signal_follows_its_data),
        on_team!(5, only_queues_with_work_are_dirty),
        on_team!(5, a_flush_of_all_misses_no_queue),
        on_team!(8, wrong_arguments_are_refused),
        on_team!(8, a_failed_team_refuses_work),
        on_team!(10, queued_work_outlives_the_table_and_its_buffers),
    ]
}

fn host_table(team: &Team, channels: usize) -> Verdict<DmaQueues> {
    table(team, DmaOptions::new().channels(channels).host_only(true))
}

fn the_probe_succeeds(cx: &Context) -> Verdict {
    Ok(DmaQueues::probe(cx.device())?)
}

fn the_table_describes_itself_and_takes_no_heap(_: &Context, team: Team) -> Verdict {
    let before = team.heap_usage();
    for (asked, channels, spread) in [(0, 1, false), (3, 3, true), (99, 8, false)] {
        let queues = table(&team, DmaOptions::new().channels(asked).spread(spread))?;
        assert_eq!(
            (queues.ranks(), queues.channels(), queues.stride()),
            (team.size(), channels, spread.into())
        );
        let last = queues.queue(team.size() - 1, channels - 1)?;
        assert_eq!((last.peer(), last.channel()), (team.size() - 1, channels - 1));
        assert_eq!(team.heap_usage(), before);
        drop(queues);
        team.host_barrier()?;
    }
    Ok(())
}

fn a_team_that_rests_on_a_gather_has_queues(cx: &Context, team: Team) -> Verdict {
    let gather = |bytes: &[u8]| Ok(team.all_gather_bytes(bytes)?.concat());
    let joined = cx.team_options().join_with(cx.platform(), team.rank(), team.size(), gather)?;
    a_signal_follows_its_data(cx, joined)
}

fn puts_and_gets_reach_every_peer_on_every_channel(cx: &Context, team: Team) -> Verdict {
    const CHANNELS: usize = 3;
    let (len, ranks, stream) = (cx.scale(67, 40_003), team.size(), cx.stream()?);
    let queues = host_table(&team, CHANNELS)?;
    let inbox = team.zeros::<u16>(ranks * CHANNELS * len)?;
    let place = |rank: usize, channel: usize| {
        (rank * CHANNELS + channel) * len..(rank * CHANNELS + channel + 1) * len
    };
    let sent_by = |rank: usize| cx.random_for::<u16>(rank as u64, inbox.len());
    let (outbox, mut echo) = (stream.upload(&sent_by(team.rank()))?, stream.zeros::<u16>(inbox.len())?);
    stream.synchronize()?;
    for (peer, channel) in (0..ranks).flat_map(|peer| (0..CHANNELS).map(move |channel| (peer, channel))) {
        let (queue, remote) = (queues.queue(peer, channel)?, inbox.slice(place(team.rank(), channel))?);
        queue.put(&remote, &outbox.slice(place(peer, channel))?)?;
        queue.get(&mut echo.slice_mut(place(peer, channel))?, &remote)?;
    }
    queues.flush()?;
    team.host_barrier()?;
    let own = team.rank() * CHANNELS * len..(team.rank() + 1) * CHANNELS * len;
    let expected: Vec<_> = (0..ranks).flat_map(|rank| sent_by(rank)[own.clone()].to_vec()).collect();
    expect_same(&stream.download(&inbox)?, &expected)?;
    expect_same(&stream.download(&echo)?, &sent_by(team.rank()))
}

fn the_local_side_may_be_pinned_or_empty(cx: &Context, team: Team) -> Verdict {
    let (queues, inbox, values) = (host_table(&team, 1)?, team.zeros::<u32>(100)?, cx.random::<u32>(100));
    let (queue, mut back) = (queues.queue(neighbours(&team).0, 0)?, cx.device().pinned::<u32>(100)?);
    queue.put(&inbox, &cx.device().pinned_from(&values)?)?;
    queue.put(&inbox.slice(5..5)?, &cx.device().alloc::<u32>(0)?)?;
    queue.get(&mut back, &inbox)?;
    queue.flush()?;
    expect_same(back.as_slice()?, &values)
}

fn a_queue_keeps_its_order(cx: &Context, team: Team) -> Verdict {
    let (len, stream, (next, previous)) = (cx.scale(4096, 4 << 20), cx.stream()?, neighbours(&team));
    let (queues, inbox) = (host_table(&team, 2)?, team.zeros::<u8>(len)?);
    let outbox = stream.upload(&cx.random_for::<u8>(team.rank() as u64, len + 12))?;
    stream.synchronize()?;
    let (queue, sent, mut expected) =
        (queues.queue(next, 1)?, cx.random_for(previous as u64, len + 12), vec![0u8; len]);
    for step in 0..12 {
        queue.put(&inbox.slice(..len >> step)?, &outbox.slice(step..step + (len >> step))?)?;
        expected[..len >> step].copy_from_slice(&sent[step..step + (len >> step)]);
    }
    queue.flush()?;
    team.host_barrier()?;
    expect_same(&stream.download(&inbox)?, &expected)
}

fn events_order_queues_against_streams(cx: &Context, team: Team) -> Verdict {
    let (stream, reader, values) = (cx.stream()?, cx.stream()?, cx.random::<u32>(1000));
    let (queues, inbox) = (host_table(&team, 1)?, team.zeros::<u32>(1000)?);
    let (source, mut outbox, mut echo) = (stream.upload(&values)?, stream.zeros(1000)?, stream.zeros(1000)?);
    stream.synchronize()?;
    let hold = Hold::new(&stream)?;
    stream.copy(&mut outbox, &source)?;
    let queue = queues.queue(neighbours(&team).0, 0)?;
    queue.wait(&stream.record()?)?;
    queue.put(&inbox, &outbox)?;
    queue.get(&mut echo, &inbox)?;
    let done = queue.record()?;
    reader.wait(&done)?;
    cx.pause();
    assert!(!done.is_reached()?, "the queue passed an event that is not reached");
    hold.release();
    expect_same(&reader.download(&echo)?, &values)
}

fn queues_can_be_captured(cx: &Context, team: Team) -> Verdict {
    let (stream, (next, previous)) = (cx.stream()?, neighbours(&team));
    let (queues, inbox, mut outbox) = (host_table(&team, 2)?, team.zeros::<u64>(64)?, stream.zeros(64)?);
    let graph = stream.capture(|stream| {
        queues.wait(&stream.record()?)?;
        queues.queue(next, 0)?.put(&inbox.slice(..32)?, &outbox.slice(..32)?)?;
        queues.queue(next, 1)?.put(&inbox.slice(32..)?, &outbox.slice(32..)?)?;
        stream.wait(&queues.record()?)
    })?;
    for round in 0..3 {
        stream.write(&mut outbox, &cx.random_for(round * 100 + team.rank() as u64, 64))?;
        stream.replay(&graph)?;
        meet(&team, &stream)?;
        expect_same(&stream.download(&inbox)?, &cx.random_for(round * 100 + previous as u64, 64))?;
        team.host_barrier()?;
    }
    Ok(())
}

fn a_signal_follows_its_data(cx: &Context, team: Team) -> Verdict {
    let (len, stream, (next, previous)) = (cx.scale(5000, 16 << 20), cx.stream()?, neighbours(&team));
    let (queues, inbox, signals) = (host_table(&team, 1)?, team.zeros::<u8>(len)?, team.zeros::<u64>(1)?);
    let outbox = stream.upload(&cx.random_for::<u8>(team.rank() as u64, len))?;
    meet(&team, &stream)?;
    queues.queue(next, 0)?.put_signal(&inbox, &outbox, signals.signal(0)?, 7)?;
    team.wait_signal(&stream, signals.signal(0)?, Compare::Equal, 7)?;
    // The end first, as it arrives last.
    let (end, expected) = (stream.download(&inbox.slice(len - 64..)?)?, cx.random_for(previous as u64, len));
    expect_same(&end, &expected[len - 64..])?;
    expect_same(&stream.download(&inbox)?, &expected)
}

fn only_queues_with_work_are_dirty(cx: &Context, team: Team) -> Verdict {
    let (stream, queues, inbox) = (cx.stream()?, host_table(&team, 4)?, team.zeros::<u8>(300)?);
    let (outbox, next) = (stream.zeros::<u8>(300)?, neighbours(&team).0);
    let dirty = || Vec::from_iter(queues.dirty().iter().map(|queue| (queue.peer(), queue.channel())));
    assert_eq!(dirty(), []);
    let hold = Hold::new(&stream)?;
    let queue = queues.queue(next, 2)?;
    queue.wait(&stream.record()?)?;
    queue.put(&inbox, &outbox)?;
    assert_eq!(dirty(), [(next, 2)]);
    // It would never return if it visited the engine that is held.
    queues.queue(next, 0)?.flush()?;
    hold.release();
    queues.flush()?;
    assert_eq!(dirty(), []);
    Ok(())
}

fn a_flush_of_all_misses_no_queue(cx: &Context, team: Team) -> Verdict {
    let (stream, queues, values) =
        (cx.stream()?, host_table(&team, 8)?, cx.random::<u32>(cx.scale(64, 1 << 20)));
    let (mut source, mut landing) = (team.alloc(values.len())?, cx.device().pinned::<u32>(values.len())?);
    stream.write(&mut source, &values)?;
    stream.synchronize()?;
    for channel in 0..8 {
        landing.as_mut_slice()?.fill(0);
        queues.queue(team.rank(), channel)?.get(&mut landing, &source)?;
        queues.flush()?;
        expect_same(landing.as_slice()?, &values)?;
    }
    Ok(())
}

fn wrong_arguments_are_refused(cx: &Context, team: Team) -> Verdict {
    use ErrorKind::InvalidArgument;
    let (stream, queues, inbox) = (cx.stream()?, host_table(&team, 2)?, team.zeros::<u32>(8)?);
    let mut plain = stream.upload(&[1u32; 8])?;
    queues.queue(team.size(), 0).fails_with(InvalidArgument)?.mentions(&["no rank"])?;
    queues.queue(0, 2).fails_with(InvalidArgument)?.mentions(&["no channel 2"])?;
    let own = queues.queue(team.rank(), 0)?;
    own.put(&inbox, &plain.slice(..7)?).fails_with(InvalidArgument)?.mentions(&["8", "7"])?;
    own.put(&plain, &inbox).fails_with(InvalidArgument)?.mentions(&["not symmetric"])?;
    own.get(&mut plain.slice_mut(..1)?, &inbox).fails_with(InvalidArgument)?;
    own.put(&inbox.slice(..4)?, &inbox.slice(2..6)?).fails_with(InvalidArgument)?.mentions(&["overlap"])?;
    assert!(queues.dirty().is_empty());
    expect_same(&stream.download(&inbox)?, &[0; 8])
}

fn a_failed_team_refuses_work(cx: &Context, team: Team) -> Verdict {
    let (queues, inbox, outbox) = (host_table(&team, 1)?, team.zeros::<u32>(8)?, cx.device().pinned(8)?);
    // A peer's abort may already end the barrier.
    let _ = team.host_barrier();
    team.abort("a test");
    queues.queue(0, 0)?.put(&inbox, &outbox).fails_with(ErrorKind::Aborted)?;
    queues.flush().fails_with(ErrorKind::Aborted).map(drop)
}

fn queued_work_outlives_the_table_and_its_buffers(cx: &Context, team: Team) -> Verdict {
    let (stream, (next, previous)) = (cx.stream()?, neighbours(&team));
    let (queues, inbox) = (host_table(&team, 1)?, team.zeros::<u32>(500)?);
    let (outbox, other) = (stream.upload(&cx.random_for::<u32>(team.rank() as u64, 500))?, cx.stream()?);
    stream.synchronize()?;
    let hold = Hold::new(&stream)?;
    queues.wait(&stream.record()?)?;
    queues.queue(next, 0)?.put(&inbox, &outbox)?;
    let done = queues.record()?;
    drop((queues, outbox));
    let _churn = other.zeros::<u32>(500)?;
    hold.release();
    done.synchronize()?;
    team.host_barrier()?;
    expect_same(&stream.download(&inbox)?, &cx.random_for(previous as u64, 500))
}
