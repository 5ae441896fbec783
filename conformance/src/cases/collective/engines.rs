//! The algorithms that use the switch and the copy engines.

use super::reference::{self, Values};
use super::results::{LEAST_SCRATCH, PLACEMENTS};
use super::trial::{Memory, REGULAR, Rig, Trial};
use crate::author::*;

pub fn cases() -> Vec<Case> {
    let without_spinning = Case::on_team(15, "without_spinning_copy_engines_gather", copy_engines_gather);
    vec![
        Case::on_team(14, "the_switch_sums", |cx, team| {
            sums(cx, &team, MulticastOptions::new().require_hardware())
        }),
        Case::on_team(14, "emulated_multicast_sums", |cx, team| {
            sums(cx, &team, MulticastOptions::new().emulated())
        }),
        on_team!(14, deterministic_sums_on_multicast_buffers_keep_rank_order).ranks_within(3..=8),
        on_team!(14, multicast_takes_any_buffer),
        on_team!(16, a_multicast_mean_is_right_where_the_sum_overflows),
        on_team!(15, copy_engines_gather),
        without_spinning.ranks(2).team_options(|team| team.stream_waits(true)),
        on_team!(15, copy_engines_gather_in_a_graph),
    ]
}

/// Reduces each rank's `input` between two multicast buffers and in place, and compares with the host.
fn all_reduce(
    comm: &Communicator,
    stream: &Stream,
    [from, to]: &mut [MulticastBuffer<u8>; 2],
    how: ReduceAs,
    input: impl Fn(usize) -> Vec<u8>,
) -> Verdict {
    let inputs: Vec<_> = (0..comm.size()).map(input).collect();
    let expected = reference::reduce(how, &inputs.iter().map(Vec::as_slice).collect::<Vec<_>>());
    let (mut from, mut to) = (from.slice_mut(..expected.len())?, to.slice_mut(..expected.len())?);
    stream.write(&mut from, &inputs[comm.rank()])?;
    comm.all_reduce(stream, &mut to, &from, how)?;
    comm.all_reduce_in_place(stream, &mut from, how)?;
    expect_same(&stream.download(&to)?, &expected).and(expect_same(&stream.download(&from)?, &expected))
}

/// On small whole numbers, whose sum is the same in any order.
fn sums(cx: &Context, team: &Team, options: MulticastOptions) -> Verdict {
    let long = cx.scale(8200 * team.size(), 1 << 18);
    let buffer = || team.alloc_multicast_with(4 * long, options);
    let mut buffers = [buffer()?, buffer()?];
    let comm = Communicator::with_options(
        team,
        CommunicatorOptions::new().max_blocks(1).algorithm(Algorithm::Multicast),
    )?;
    let stream = cx.stream()?;
    let mut calls = vec![
        (DataType::F32, Reduce::Sum, long),
        (DataType::F32, Reduce::Sum, 3),
        (DataType::F32, Reduce::Max, 8),
    ];
    for data_type in [DataType::F32, DataType::F16, DataType::BF16, DataType::F64] {
        calls.extend([(data_type, Reduce::Sum, 264), (data_type, Reduce::Mean, 8)]);
    }
    for (key, (data_type, reduce, count)) in calls.into_iter().enumerate() {
        let input = |rank: usize| {
            reference::input(&mut cx.rng((key << 8 | rank) as u64), data_type, Values::Whole, count)
        };
        all_reduce(&comm, &stream, &mut buffers, reduce.on(data_type), input)
            .map_err(|stop| stop.within(format_args!("{reduce} of {count} {data_type}")))?;
    }
    Ok(())
}

/// Through multicast scratch memory where there is a switch, and emulated elsewhere.
fn multicast_takes_any_buffer(cx: &Context, team: Team) -> Verdict {
    let long = cx.scale(5500, 300_001);
    let options =
        CommunicatorOptions::new().algorithm(Algorithm::Multicast).scratch_bytes(LEAST_SCRATCH).max_blocks(1);
    let mut rig = Rig::new(cx, &team, options, 4 * long * team.size())?;
    for collective in REGULAR {
        let trial = Trial {
            algorithm: Algorithm::Multicast,
            values: Values::Whole,
            root: 1,
            ..Trial::new(collective, 37)
        };
        for (key, (input, output)) in PLACEMENTS.into_iter().enumerate() {
            let data_type = [DataType::F32, DataType::BF16, DataType::F16][key % 3];
            rig.run(Trial { input, output, data_type, skew: [key % 2 * 2, key / 3 * 4], ..trial })?;
        }
        // Long enough to use every slot twice.
        let count = if collective == Collective::AllReduce { long * team.size() } else { long };
        if !matches!(collective, Collective::Reduce | Collective::AllToAll) {
            rig.run(Trial { count, input: None, output: Memory::Ordinary, ..trial })?;
        }
    }
    Ok(())
}

fn a_multicast_mean_is_right_where_the_sum_overflows(cx: &Context, team: Team) -> Verdict {
    const HUGE: [f32; 4] = [1.7014118e38, -1.7014118e38, 1.0, 0.0];
    let comm = Communicator::with_options(&team, CommunicatorOptions::new().algorithm(Algorithm::Multicast))?;
    let (stream, mut multicast) = (cx.stream()?, team.alloc_multicast::<f32>(HUGE.len())?);
    let mut ordinary = stream.alloc(HUGE.len())?;
    stream.write(&mut multicast, &HUGE)?;
    team.barrier(&stream)?;
    team.multicast_load_reduce(&stream, &mut ordinary, multicast.multicast(), Reduce::Mean)?;
    for mut buffer in [ordinary.view_mut(), multicast.view_mut()] {
        comm.all_reduce_in_place(&stream, &mut buffer, Reduce::Mean)?;
        expect_same(&stream.download(&buffer)?, &HUGE)?;
    }
    Ok(())
}

fn deterministic_sums_on_multicast_buffers_keep_rank_order(cx: &Context, team: Team) -> Verdict {
    let mut buffers = [team.alloc_multicast(4096)?, team.alloc_multicast(4096)?];
    let options = CommunicatorOptions::new().deterministic(true).algorithm(Algorithm::Multicast);
    let comm = Communicator::with_options(&team, options)?;
    let input =
        |rank: usize| reference::input(&mut cx.rng(rank as u64), DataType::F32, Values::Ordinary, 1024);
    all_reduce(&comm, &cx.stream()?, &mut buffers, Reduce::Sum.on(DataType::F32), input)
}

fn copy_engines_gather(cx: &Context, team: Team) -> Verdict {
    Communicator::new(&team)?
        .using(Algorithm::Dma)
        .fails_with(ErrorKind::InvalidState)?
        .mentions(&["dma"])?;
    let long = LEAST_SCRATCH / team.size() + 3;
    let mut rig =
        Rig::new(cx, &team, CommunicatorOptions::new().dma(true).scratch_bytes(LEAST_SCRATCH), long)?;
    assert_eq!(
        rig.comm.using(Algorithm::Dma)?.algorithm_for(Collective::AllGather, 64 << 10),
        Algorithm::Dma
    );
    for collective in [Collective::AllGather, Collective::AllToAll] {
        let trial =
            Trial { algorithm: Algorithm::Dma, data_type: DataType::U8, ..Trial::new(collective, 37) };
        for (input, output) in PLACEMENTS {
            rig.run(Trial { input, output, skew: [1, 2], ..trial })?;
        }
        rig.run(Trial { count: 0, ..trial })?;
        rig.run(Trial { count: long, input: None, output: Memory::Ordinary, ..trial })?;
    }
    Ok(())
}

fn copy_engines_gather_in_a_graph(cx: &Context, team: Team) -> Verdict {
    let mut rig = Rig::new(cx, &team, CommunicatorOptions::new().dma(true), 256)?;
    let stream = rig.stream.clone();
    for collective in [Collective::AllGather, Collective::AllToAll] {
        let trial = Trial { algorithm: Algorithm::Dma, ..Trial::new(collective, 64) };
        let graph = stream.capture(|stream| rig.enqueue(stream, trial))?;
        for _ in 0..3 {
            let expected = rig.prepare(trial)?;
            stream.replay(&graph)?;
            rig.check(trial, expected)?;
            rig.run(trial)?;
        }
    }
    Ok(())
}
