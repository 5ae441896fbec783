//! Buffers that a rank already has, registered with a team.

use crate::author::*;
use crate::cases::team::{exercise, same_everywhere};

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_team!(9, registered_buffers_take_puts_gets_and_signals).ranks(3),
        on_team!(9, a_collective_works_on_registered_buffers).ranks(3),
        on_team!(9, a_dma_queue_reaches_a_registered_buffer).ranks(2),
        on_team!(9, a_buffer_serves_two_teams_and_outlives_them).ranks(2),
        on_team!(10, lists_of_ranges_move_between_unequal_buffers).ranks(3),
        on_team!(10, a_range_past_a_peers_end_is_refused).ranks(2),
        on_team!(11, what_cannot_be_registered_is_refused).ranks(2),
        on_team!(12, a_late_put_never_reaches_reused_memory).ranks(2),
    ]
}

fn registered_buffers_take_puts_gets_and_signals(cx: &Context, team: Team) -> Verdict {
    let (stream, next, previous) = (cx.stream()?, (team.rank() + 1) % 3, (team.rank() + 2) % 3);
    let data = |rank: usize| cx.random_for::<u32>(rank as u64, 100);
    // Each rank's buffers lie at other offsets of their allocations.
    let _padding = stream.alloc::<u8>(1000 * team.rank())?;
    let (mut buffer, mut words, mut back) =
        (stream.alloc::<u32>(100)?, stream.zeros::<u64>(1)?, stream.alloc(100)?);
    let (inbox, signals) = (team.register(&stream, &mut buffer)?, team.register(&stream, &mut words)?);
    let message = stream.upload(&data(team.rank()))?;
    team.put_signal(&stream, &inbox, &message, signals.signal(0)?, SignalOp::Add(1), next)?;
    team.wait_signal(&stream, signals.signal(0)?, Compare::AtLeast, 1)?;
    team.get(&stream, &mut back, &inbox, next)?;
    expect_same(&stream.download(&buffer)?, &data(previous))?;
    expect_same(&stream.download(&back)?, &data(team.rank()))
}

fn a_collective_works_on_registered_buffers(cx: &Context, team: Team) -> Verdict {
    let (stream, communicator, len) = (cx.stream()?, Communicator::new(&team)?, cx.scale(40_000, 4 << 20));
    let data = |rank: usize| cx.random_for::<u32>(rank as u64, len + rank);
    let mut buffer = stream.upload(&data(team.rank()))?;
    let mut values = team.register(&stream, &mut buffer)?;
    assert!(team.locate(values.slice(..len)?).is_some(), "the collective would stage it");
    communicator.all_reduce_in_place(&stream, &mut values.slice_mut(..len)?, Reduce::Sum)?;
    let (inputs, mut expected) = ([0, 1, 2].map(data), data(team.rank()));
    for (at, sum) in expected[..len].iter_mut().enumerate() {
        *sum = inputs.iter().fold(0u32, |sum, input| sum.wrapping_add(input[at]));
    }
    expect_same(&stream.download(&buffer)?, &expected)
}

fn a_dma_queue_reaches_a_registered_buffer(cx: &Context, team: Team) -> Verdict {
    let kernel = team.agree(test_kernels!("../dma/dma").kernel(team.device(), "put_pieces"))?;
    let (stream, peer, signals) = (cx.stream()?, 1 - team.rank(), team.zeros::<u64>(1)?);
    let queues = crate::cases::dma::table(&team, DmaOptions::new())?;
    let data = |rank: usize| cx.random_for::<u8>(rank as u64, 4096);
    let (mut buffer, message) = (stream.zeros::<u8>(4096)?, stream.upload(&data(team.rank()))?);
    let inbox = team.register(&stream, &mut buffer)?;
    let arguments: [&dyn Argument; _] =
        [&queues, &inbox.symmetric(), &message, &2048u64, &2u32, &signals.signal(0)?, &(peer as u32), &0u32];
    // SAFETY: both buffers hold the two pieces.
    unsafe { stream.launch(&kernel, Launch::new(1, 1), &arguments) }?;
    team.wait_signal(&stream, signals.signal(0)?, Compare::NotEqual, 0)?;
    expect_same(&stream.download(&buffer)?, &data(peer))
}

fn a_buffer_serves_two_teams_and_outlives_them(cx: &Context, team: Team) -> Verdict {
    let (stream, peer) = (cx.stream()?, 1 - team.rank());
    let mut buffer = stream.zeros::<usize>(2)?;
    let parts = [team.split(0, 0)?, team.split(0, 0)?];
    let registered = [parts[0].register(&stream, &mut buffer)?, parts[1].register(&stream, &mut buffer)?];
    for (at, (part, inbox)) in parts.iter().zip(&registered).enumerate() {
        part.put(&stream, &inbox.slice(at..=at)?, &stream.upload(&[10 * at + team.rank()])?, peer)?;
        part.barrier(&stream)?;
    }
    drop((registered, parts));
    expect_same(&stream.download(&buffer)?, &[peer, 10 + peer])
}

fn lists_of_ranges_move_between_unequal_buffers(cx: &Context, team: Team) -> Verdict {
    let (stream, lens) = (cx.stream()?, [0, 50, 5000]);
    let mut buffer = stream.zeros::<u16>(lens[team.rank()])?;
    let pool = team.register(&stream, &mut buffer)?;
    assert_eq!((0..3).map(|peer| team.peer_len(&pool, peer)).collect::<Result<Vec<_>>>()?, lens);
    let (data, mut expected) = (cx.random_for::<u16>(0, 40), vec![0; lens[team.rank()]]);
    if team.rank() == 0 {
        let (source, mut back) = (stream.upload(&data)?, stream.alloc::<u16>(40)?);
        team.put_ranges(
            &stream,
            &pool,
            &source,
            &[CopyRange::new(4970, 0, 30), CopyRange::new(3, 30, 10)],
            2,
        )?;
        team.get_ranges(
            &stream,
            &mut back,
            &pool,
            &[CopyRange::new(30, 3, 10), CopyRange::new(0, 4970, 30)],
            2,
        )?;
        expect_same(&stream.download(&back)?, &data)?;
    } else if team.rank() == 2 {
        expected[4970..].copy_from_slice(&data[..30]);
        expected[3..13].copy_from_slice(&data[30..]);
    }
    team.barrier(&stream)?;
    expect_same(&stream.download(&buffer)?, &expected)
}

fn a_range_past_a_peers_end_is_refused(cx: &Context, team: Team) -> Verdict {
    let stream = cx.stream()?;
    let (mut buffer, source) = (stream.zeros::<u32>([100, 10][team.rank()])?, stream.upload(&[1; 11])?);
    let pool = team.register(&stream, &mut buffer)?;
    if team.rank() == 0 {
        let refused =
            |result: Result<()>, words| result.fails_with(ErrorKind::InvalidArgument)?.mentions(words);
        refused(team.put(&stream, &pool.slice(..11)?, &source, 1), &["rank 1", "40 bytes"])?;
        refused(team.put_ranges(&stream, &pool, &source, &[CopyRange::new(5, 0, 6)], 1), &["has 10"])?;
        assert!(team.locate(pool.slice(..11)?).is_none(), "a collective could write past rank 1's end");
    }
    team.barrier(&stream)?;
    expect_same(&stream.download(&buffer)?, &vec![0; buffer.len()])
}

fn what_cannot_be_registered_is_refused(cx: &Context, team: Team) -> Verdict {
    let (stream, odd) = (cx.stream()?, team.rank() == 1);
    let (mut plain, mut other) = (stream.zeros::<u32>(100)?, stream.zeros::<u32>(100)?);
    let (mut pinned, mut symmetric) = (cx.device().pinned::<u32>(100)?, team.alloc::<u32>(100)?);
    let mut registered = team.register(&stream, &mut other)?;
    let refused = |result: Result<SymmetricBuffer<u32>>, words| {
        same_everywhere(&team, result.fails_with(ErrorKind::InvalidArgument)?)?.mentions(&["rank 1", words])
    };
    let bad = [
        (pinned.view_mut(), "device memory"),
        (symmetric.view_mut(), "symmetric already"),
        (other.view_mut(), "registered with this team"),
    ];
    for (mut view, words) in bad {
        refused(
            if odd { team.register(&stream, &mut view) } else { team.register(&stream, &mut plain) },
            words,
        )?;
    }
    refused(team.register(&stream, &mut plain.slice_mut(team.rank()..)?), "multiple of 256")?;
    let mut floats = stream.zeros::<f32>(100)?;
    let mixed = if odd {
        team.register(&stream, &mut floats).map(drop)
    } else {
        team.register(&stream, &mut plain).map(drop)
    };
    mixed.fails_with(ErrorKind::Mismatch)?.mentions(&["f32"])?;
    team.realloc(&stream, &mut registered, 200)
        .fails_with(ErrorKind::InvalidArgument)?
        .mentions(&["registered"])?;
    drop(registered);
    stream.synchronize()?;
    team.register(&stream, &mut other)?;
    exercise(cx, &team)
}

/// Rank 0 drops its buffer, and in the second round the team too, before rank 1 puts into it.
fn a_late_put_never_reaches_reused_memory(cx: &Context, team: Team) -> Verdict {
    let stream = cx.stream()?;
    for drops_team in [false, true] {
        let (part, mut buffer) = (team.split(0, 0)?, stream.zeros::<u32>(64)?);
        let inbox = part.register(&stream, &mut buffer)?;
        if team.rank() == 1 {
            team.host_barrier()?;
            part.put(&stream, &inbox, &stream.upload(&[7; 64])?, 0)?;
            stream.synchronize()?;
            team.host_barrier()?;
            continue;
        }
        drop((inbox, buffer));
        let _kept = Some(part).filter(|_| !drops_team);
        cx.pause();
        let fresh = (0..4).map(|_| stream.zeros::<u32>(64)).collect::<Result<Vec<_>>>()?;
        stream.synchronize()?;
        team.host_barrier()?;
        team.host_barrier()?;
        fresh.iter().try_for_each(|fresh| expect_same(&stream.download(fresh)?, &[0; 64]))?;
    }
    Ok(team.host_barrier()?)
}
