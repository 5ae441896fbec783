//! Many calls: in graphs, on several streams, and across the wrap of the device's counts.

use super::pairs::uneven_exchange;
use super::results::ALGORITHMS;
use super::trial::{Memory, REGULAR, Rig, Trial};
use crate::author::*;

pub fn cases() -> Vec<Case> {
    vec![
        on_team!(8, a_graph_is_replayed_between_eager_calls),
        on_team!(8, every_collective_can_be_captured),
        on_team!(8, a_call_allocates_nothing_and_waits_for_nothing),
        on_team!(8, a_graph_outlives_its_communicator),
        on_team!(9, two_streams_need_no_event).ranks_within(2..=2),
        on_team!(9, calls_queued_back_to_back_do_not_disturb_each_other),
        on_team!(9, the_barrier_waits_for_the_last_rank),
        on_team!(10, counts_of_calls_wrap).ranks_within(2..=3),
    ]
}

/// With new input for each replay, and a rank that is late now and then.
pub fn a_graph_is_replayed_between_eager_calls(cx: &Context, team: Team) -> Verdict {
    let mut rig = Rig::new(cx, &team, CommunicatorOptions::new(), 256)?;
    let stream = rig.stream.clone();
    let packets = Trial::new(Collective::AllReduce, 16);
    let staged = Trial { algorithm: Algorithm::TwoShot, input: None, output: Memory::Ordinary, ..packets };
    let mut graphs = Vec::new();
    for trial in [packets, staged, Trial { algorithm: Algorithm::TwoShotPackets, ..staged }] {
        graphs.push((trial, stream.capture(|stream| rig.enqueue(stream, trial))?));
    }
    let mut rng = cx.rng(u64::MAX);
    for replay in 0..cx.scale(24, 200) {
        let (trial, graph) = &graphs[replay % graphs.len()];
        let expected = rig.prepare(*trial)?;
        if replay % 23 == 3 && team.rank() == 1 {
            cx.pause();
        }
        stream.replay(graph)?;
        rig.check(*trial, expected)?;
        if rng.bool() {
            rig.run(if rng.bool() { packets } else { staged })?;
        }
    }
    Ok(())
}

fn every_collective_can_be_captured(cx: &Context, team: Team) -> Verdict {
    let mut rig = Rig::new(cx, &team, CommunicatorOptions::new(), 256)?;
    let (comm, stream) = (rig.comm.clone(), rig.stream.clone());
    for collective in REGULAR {
        for algorithm in [Algorithm::Packets, Algorithm::OneShot] {
            let trial = Trial { algorithm, output: Memory::Ordinary, ..Trial::new(collective, 12) };
            let graph = stream.capture(|stream| rig.enqueue(stream, trial))?;
            for _ in 0..3 {
                let expected = rig.prepare(trial)?;
                stream.replay(&graph)?;
                rig.check(trial, expected)?;
            }
        }
    }
    let (rank, ranks) = (team.rank(), team.size());
    let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    for len in [4, 1100] {
        let (mut input, mut output) = (stream.alloc::<u32>(len)?, stream.alloc::<u32>(len)?);
        let graph = stream.capture(|stream| {
            comm.send_receive(stream, &mut output, previous, &input, next)?;
            comm.barrier(stream)
        })?;
        for replay in 0..3 {
            let message = |rank: usize| cx.random_for::<u32>((replay * ranks + rank) as u64, len);
            stream.write(&mut input, &message(rank))?;
            stream.replay(&graph)?;
            expect_same(&stream.download(&output)?, &message(previous))?;
        }
    }
    Ok(())
}

fn a_call_allocates_nothing_and_waits_for_nothing(cx: &Context, team: Team) -> Verdict {
    let mut rig = Rig::new(cx, &team, CommunicatorOptions::new(), 256)?;
    let stream = rig.stream.clone();
    let staged = Trial {
        algorithm: Algorithm::TwoShot,
        output: Memory::Ordinary,
        ..Trial::new(Collective::AllReduce, 64)
    };
    // The first wait through stream operations sets up the stream's link to the watchdog.
    rig.run(staged)?;
    let expected = rig.prepare(staged)?;
    let hold = Hold::new(&stream)?;
    {
        let _no_growth = NoGrowth::enter();
        rig.enqueue(&stream, staged)?;
    }
    hold.release();
    rig.check(staged, expected)
}

fn a_graph_outlives_its_communicator(cx: &Context, team: Team) -> Verdict {
    let (comm, stream) = (Communicator::new(&team)?.using(Algorithm::TwoShot)?, cx.stream()?);
    let mut buffer = stream.upload(&[1_u32; 50])?;
    let graph = stream.capture(|stream| comm.all_reduce_in_place(stream, &mut buffer, Reduce::Sum))?;
    drop(comm);
    let mut churn = team.alloc::<u32>(4096)?;
    stream.fill(&mut churn, u32::MAX)?;
    stream.replay(&graph)?;
    expect_same(&stream.download(&buffer)?, &[team.size() as u32; 50])?;
    expect_same(&stream.download(&churn)?, &[u32::MAX; 4096])
}

/// The first stream is held, so that without an order the second call would meet the peer's first.
fn two_streams_need_no_event(cx: &Context, team: Team) -> Verdict {
    let comm = Communicator::new(&team)?;
    let streams = [cx.stream()?, cx.stream()?];
    for algorithm in [Algorithm::Packets, Algorithm::TwoShot] {
        let comm = comm.using(algorithm)?;
        let mut buffers = [streams[0].upload(&[1_u32; 40])?, streams[1].upload(&[100_u32; 40])?];
        streams.iter().try_for_each(Stream::synchronize)?;
        team.host_barrier()?;
        let hold = if team.rank() == 0 { Some(Hold::new(&streams[0])?) } else { None };
        for (stream, buffer) in streams.iter().zip(&mut buffers) {
            comm.all_reduce_in_place(stream, buffer, Reduce::Sum)?;
        }
        cx.pause();
        drop(hold);
        expect_same(&streams[1].download(&buffers[1])?, &[200; 40])?;
        expect_same(&streams[0].download(&buffers[0])?, &[2; 40])?;
    }
    Ok(())
}

/// No host waits in between, so fast ranks run as far ahead as the kernels let them.
fn calls_queued_back_to_back_do_not_disturb_each_other(cx: &Context, team: Team) -> Verdict {
    let (comm, stream) = (Communicator::new(&team)?, cx.stream()?);
    let mut rng = cx.rng(u64::MAX);
    let mut calls = Vec::new();
    for key in 0..cx.scale(20, 100) {
        let len = [1, 64, cx.scale(300, 30_000)][rng.usize(..3)];
        let inputs: Vec<_> =
            (0..team.size() as u64).map(|rank| cx.random_for::<u32>(key << 8 | rank, len)).collect();
        calls.push((stream.upload(&inputs[team.rank()])?, inputs));
    }
    let mut expected = Vec::new();
    for (buffer, inputs) in &mut calls {
        let comm = comm.using(ALGORITHMS[rng.usize(..ALGORITHMS.len())])?;
        if rng.bool() {
            comm.broadcast_in_place(&stream, buffer, 0)?;
            expected.push(inputs[0].clone());
        } else {
            comm.all_reduce_in_place(&stream, buffer, Reduce::Max)?;
            expected.push(
                (0..buffer.len())
                    .map(|at| inputs.iter().fold(0, |most, input| input[at].max(most)))
                    .collect(),
            );
        }
    }
    calls
        .iter()
        .zip(expected)
        .try_for_each(|((buffer, _), expected)| expect_same(&stream.download(buffer)?, &expected))
}

fn the_barrier_waits_for_the_last_rank(cx: &Context, team: Team) -> Verdict {
    let (comm, stream) = (Communicator::new(&team)?, cx.stream()?);
    let is_late = team.rank() == team.size() - 1;
    if !is_late {
        comm.barrier(&stream)?;
        let passed = stream.record()?;
        cx.pause();
        assert!(!passed.is_reached()?, "the barrier let a rank pass before the last had come");
    }
    team.host_barrier()?;
    if is_late {
        comm.barrier(&stream)?;
    }
    Ok(stream.synchronize()?)
}

/// A large message, small ones until the count has wrapped, and large ones again: the untouched parts of the
/// mailboxes, still zero, must not pass for the packets of round zero.
fn counts_of_calls_wrap(cx: &Context, team: Team) -> Verdict {
    for wrap in [1_u32 << 31, 0] {
        let mut rig =
            Rig::new(cx, &team, CommunicatorOptions::new().first_epoch(wrap.wrapping_sub(5)), 1024)?;
        let (comm, stream) = (rig.comm.clone(), rig.stream.clone());
        for (key, count) in (0..).zip([100, 2, 2, 2, 256, 256, 256]) {
            let trial = Trial::new(Collective::AllReduce, count);
            let expected = rig.prepare(trial)?;
            if team.rank() == 0 && count == 256 {
                cx.pause();
            }
            rig.enqueue(&stream, trial)?;
            rig.check(trial, expected)?;
            rig.run(Trial { algorithm: Algorithm::TwoShot, ..trial })?;
            rig.run(Trial { algorithm: Algorithm::TwoShot, output: Memory::Ordinary, ..trial })?;
            rig.run(Trial { algorithm: Algorithm::TwoShotPackets, ..trial })?;
            uneven_exchange(cx, &comm, &stream, key, count)?;
        }
    }
    Ok(())
}
