//! Send, receive and all-to-all-v.

use std::ops::Range;

use super::results::LEAST_SCRATCH;
use crate::author::*;

pub fn cases() -> Vec<Case> {
    vec![
        on_team!(7, messages_of_any_length_arrive).ranks_within(2..=3),
        on_team!(7, messages_keep_their_order_past_a_slow_receiver).ranks_within(2..=3),
        on_team!(7, a_ring_passes_messages_on),
        on_team!(7, all_to_all_v_takes_uneven_counts),
        on_team!(1, gather_and_scatter_serve_every_root).ranks_within(2..=3),
        on_team!(7, a_group_takes_its_messages_in_any_order).ranks(3),
        on_team!(7, a_group_that_cannot_be_right_is_refused).ranks(3),
        Case::on_team(
            7,
            "a_group_takes_its_messages_in_any_order_through_streams",
            a_group_takes_its_messages_in_any_order,
        )
        .ranks(3)
        .team_options(|options| options.stream_waits(true)),
    ]
}

/// Rank 0 to rank 1, while any others do nothing.
pub fn messages_of_any_length_arrive(cx: &Context, team: Team) -> Verdict {
    let longest = cx.scale(140_001, 3_000_001);
    let options = CommunicatorOptions::new().scratch_bytes(LEAST_SCRATCH);
    let (comm, stream) = (Communicator::with_options(&team, options)?, cx.stream()?);
    let (mut symmetric, mut ordinary) = (team.alloc::<u8>(longest + 4)?, stream.alloc::<u8>(longest + 4)?);
    for mut buffer in [symmetric.view_mut(), ordinary.view_mut()] {
        for (len, skew) in [(0, 0), (1, 3), (4096, 0), (4097, 1), (5000, 4), (longest, 0)] {
            let message = cx.random_for::<u8>(len as u64, len);
            if team.rank() == 0 {
                comm.send(&stream, &stream.upload(&message)?, 1)?;
            } else if team.rank() == 1 {
                let mut part = buffer.slice_mut(skew..skew + len)?;
                stream.fill(&mut part, 0)?;
                comm.receive(&stream, &mut part, 0)?;
                expect_same(&stream.download(&part)?, &message)?;
            }
        }
    }
    Ok(stream.synchronize()?)
}

fn messages_keep_their_order_past_a_slow_receiver(cx: &Context, team: Team) -> Verdict {
    let (comm, stream) = (Communicator::new(&team)?, cx.stream()?);
    let messages =
        [3, 9, 1, 2000, 4, 4, 4].into_iter().zip(0..).map(|(len, key)| cx.random_for::<u32>(key, len));
    let mut buffers = Vec::new();
    for message in messages.clone() {
        buffers.push(if team.rank() == 1 {
            stream.upload(&message)?
        } else {
            stream.zeros(message.len())?
        });
    }
    if team.rank() == 1 {
        buffers.iter().try_for_each(|buffer| comm.send(&stream, buffer, 0))?;
    } else if team.rank() == 0 {
        cx.pause();
        buffers.iter_mut().try_for_each(|buffer| comm.receive(&stream, buffer, 1))?;
        for (buffer, message) in buffers.iter().zip(messages) {
            expect_same(&stream.download(buffer)?, &message)?;
        }
    }
    Ok(stream.synchronize()?)
}

fn a_ring_passes_messages_on(cx: &Context, team: Team) -> Verdict {
    let (comm, stream) = (Communicator::new(&team)?, cx.stream()?);
    let (rank, ranks) = (team.rank(), team.size());
    for len in [10, cx.scale(1500, 1 << 20)] {
        let message = |rank: usize| cx.random_for::<u32>(rank as u64, len);
        let (input, mut output) = (stream.upload(&message(rank))?, team.alloc(len)?);
        // A step of zero sends to this rank itself.
        for step in [1, 0, ranks - 1] {
            let from = (rank + ranks - step) % ranks;
            comm.send_receive(&stream, &mut output, from, &input, (rank + step) % ranks)?;
            expect_same(&stream.download(&output)?, &message(from))?;
        }
    }
    Ok(())
}

fn all_to_all_v_takes_uneven_counts(cx: &Context, team: Team) -> Verdict {
    let (comm, stream) = (Communicator::new(&team)?, cx.stream()?);
    for (key, longest) in [(0, 9), (1, 1100), (2, cx.scale(1100, 300_000)), (3, 0)] {
        uneven_exchange(cx, &comm, &stream, key, longest)?;
    }
    Ok(())
}

/// Each pair exchanges nothing, a few elements or about `longest`. Ranks differ in the kind of their output.
pub fn uneven_exchange(
    cx: &Context,
    comm: &Communicator,
    stream: &Stream,
    key: u64,
    longest: usize,
) -> Verdict {
    let (rank, ranks) = (comm.rank(), comm.size());
    let message = |from: usize, to: usize| {
        let key = key << 16 | (from * ranks + to) as u64;
        let mut rng = cx.rng(key);
        let len = [0, rng.usize(..8), longest - rng.usize(..=longest / 20)][rng.usize(..3)];
        cx.random_for::<u32>(key, len)
    };
    // Each message is followed by an element that is not sent, or must not be written.
    let pack = |messages: Vec<Vec<u32>>| {
        let (mut all, mut ranges) = (Vec::new(), Vec::<Range<usize>>::new());
        for message in messages {
            ranges.push(all.len()..all.len() + message.len());
            all.extend(message.into_iter().chain([7]));
        }
        (all, ranges)
    };
    let (input, to_each) = pack((0..ranks).map(|to| message(rank, to)).collect());
    let (expected, from_each) = pack((0..ranks).map(|from| message(from, rank)).collect());
    let mut symmetric =
        comm.team().alloc_with::<u32>(expected.len(), AllocOptions::new().max_over_ranks(true))?;
    let mut ordinary = stream.alloc::<u32>(expected.len())?;
    let is_symmetric = (rank + key as usize).is_multiple_of(2);
    let mut output = if is_symmetric { symmetric.slice_mut(..expected.len())? } else { ordinary.view_mut() };
    stream.fill(&mut output, 7)?;
    comm.all_to_all_v(stream, &mut output, &from_each, &stream.upload(&input)?, &to_each)?;
    expect_same(&stream.download(&output)?, &expected)
}

fn gather_and_scatter_serve_every_root(cx: &Context, team: Team) -> Verdict {
    const PIECE: usize = 1500;
    let (comm, stream, rank) = (Communicator::new(&team)?, cx.stream()?, team.rank());
    let all = cx.random_for::<u32>(0, PIECE * team.size());
    let own = &all[rank * PIECE..][..PIECE];
    let piece = stream.upload(own)?;
    for root in 0..team.size() {
        let (mut whole, mut back) =
            (stream.zeros(if rank == root { all.len() } else { 0 })?, stream.zeros(PIECE)?);
        comm.gather(&stream, &mut whole, &piece, root)?;
        comm.scatter(&stream, &mut back, &whole, root)?;
        expect_same(&stream.download(&whole)?, &all[..whole.len()])?;
        expect_same(&stream.download(&back)?, own)?;
    }
    comm.gather(&stream, &mut stream.alloc(1)?, &piece, rank)
        .fails_with(ErrorKind::InvalidArgument)?
        .mentions(&["1500"])
}

/// Two messages from every rank to every rank, the second too large to be sent ahead of its receive.
fn a_group_takes_its_messages_in_any_order(cx: &Context, team: Team) -> Verdict {
    let (comm, stream, rank, size) = (Communicator::new(&team)?, cx.stream()?, team.rank(), team.size());
    let message =
        |from: usize, to: usize, len: usize| cx.random_for::<u32>((len + from * size + to) as u64, len);
    let (mut peers, mut outgoing, mut incoming) = (Vec::from_iter(0..size), Vec::new(), Vec::new());
    cx.rng(rank as u64).shuffle(&mut peers);
    for (peer, len) in peers.into_iter().flat_map(|peer| [(peer, 3), (peer, 1100)]) {
        outgoing.push((stream.upload(&message(rank, peer, len))?, peer));
        incoming.push((stream.zeros::<u32>(len)?, peer));
    }
    let sends = Vec::from_iter(outgoing.iter().map(|(buffer, peer)| (buffer.view(), *peer)));
    comm.send_receive_group(&stream, &mut [], &sends).fails_with(ErrorKind::InvalidArgument)?;
    let mut receives = Vec::from_iter(incoming.iter_mut().map(|(buffer, peer)| (buffer.view_mut(), *peer)));
    comm.send_receive_group(&stream, &mut receives, &sends)?;
    incoming.iter().try_for_each(|(buffer, peer)| {
        expect_same(&stream.download(buffer)?, &message(*peer, rank, buffer.len()))
    })?;
    assert!(comm.is_idle());
    Ok(())
}

/// The receive that overlaps would run a step before the send.
fn a_group_that_cannot_be_right_is_refused(cx: &Context, team: Team) -> Verdict {
    let (comm, stream, rank) = (Communicator::new(&team)?, cx.stream()?, team.rank());
    let (next, previous) = ((rank + 1) % 3, (rank + 2) % 3);
    let (sent, mut received) = (stream.zeros::<u32>(16)?, stream.zeros::<u32>(8)?);
    // SAFETY: `sent` outlives the alias.
    let mut alias = unsafe { team.device().raw_view::<u32>(sent.slice(8..)?.address(), 8) }?;
    let mut receives = [(alias.view_mut(), previous), (received.view_mut(), next)];
    comm.send_receive_group(
        &stream,
        &mut receives,
        &[(sent.slice(..8)?, next), (sent.slice(4..12)?, previous)],
    )
    .fails_with(ErrorKind::InvalidArgument)?
    .mentions(&["overlap"])?;
    comm.send_receive_group(&stream, &mut [(received.view_mut(), rank)], &[(sent.slice(..7)?, rank)])
        .fails_with(ErrorKind::InvalidArgument)?
        .mentions(&["itself", "same length"])?;
    comm.barrier(&stream)?;
    Ok(stream.synchronize()?)
}
