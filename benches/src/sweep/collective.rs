//! Timing and checking a collective.

use symgpu::{Algorithm, AsViewMut, Collective, Communicator, DataType, Error, Multicasting, Result};

use super::data::Sequence;
use super::timer::Timer;
use super::{Measurement, one_sided};

const ROOT: usize = 0;
/// All ones is a NaN in every float type.
pub(super) const POISON: u8 = 0xff;

pub(super) fn measure(
    timer: &Timer<'_>,
    comm: &Communicator,
    kind: Collective,
    bytes: usize,
) -> Result<Measurement> {
    let (team, piece) = (timer.team, bytes / comm.size());
    if kind == Collective::Barrier {
        return one_sided::barrier(timer, || comm.barrier(timer.stream));
    }
    let output = if kind == Collective::ReduceScatter { piece } else { bytes };
    let input = if kind == Collective::AllGather { piece } else { bytes };
    if timer.sweep.ordinary {
        let buffers = team.agree((|| Ok((team.device().alloc(output)?, team.device().alloc(input)?)))())?;
        measure_on(timer, comm, kind, buffers)
    } else if uses_multicast(timer) {
        measure_on(timer, comm, kind, (team.alloc_multicast(output)?, team.alloc_multicast(input)?))
    } else {
        measure_on(timer, comm, kind, (team.alloc(output)?, team.alloc(input)?))
    }
}

fn uses_multicast(timer: &Timer<'_>) -> bool {
    timer.sweep.algorithm == Algorithm::Multicast
}

fn measure_on<B: AsViewMut<u8>>(
    timer: &Timer<'_>,
    comm: &Communicator,
    kind: Collective,
    (mut output, mut input): (B, B),
) -> Result<Measurement> {
    let (stream, sweep, ranks) = (timer.stream, timer.sweep, comm.size());
    let bytes = output.view().len().max(input.view().len());
    let (piece, reduction) = (bytes / ranks, sweep.reduce.on(sweep.data_type));
    let input_of = |rank| Sequence::input(sweep.data_type, rank, bytes);
    input_of(comm.rank()).write(stream, &mut input)?;
    stream.fill(&mut output, POISON)?;

    let pieces: Vec<_> = (0..ranks).map(|rank| rank * piece..(rank + 1) * piece).collect();
    let time_us = timer.time(|| match kind {
        Collective::AllReduce => comm.all_reduce(stream, &mut output, &input, reduction),
        Collective::ReduceScatter => comm.reduce_scatter(stream, &mut output, &input, reduction),
        Collective::Reduce => comm.reduce(stream, &mut output, &input, reduction, ROOT),
        Collective::AllGather => comm.all_gather(stream, &mut output, &input),
        Collective::Broadcast => comm.broadcast(stream, &mut output, &input, ROOT),
        Collective::AllToAll => comm.all_to_all(stream, &mut output, &input),
        Collective::AllToAllV => comm.all_to_all_v(stream, &mut output, &pieces, &input, &pieces),
        Collective::SendReceive => {
            comm.send_receive(stream, &mut output, timer.previous(), &input, timer.next())
        }
        other => Err(Error::unsupported(format!("{other} has no benchmark"))),
    })?;

    let own = comm.rank() * piece;
    let reduced = |offset| {
        let reference = Sequence::reduced(sweep.data_type, sweep.reduce, ranks, bytes);
        reference.count_wrong(stream, &output, offset, tolerance(timer))
    };
    let gathered = |offset| {
        let from = |rank: usize| {
            input_of(rank).count_wrong(stream, &output.view().slice(pieces[rank].clone())?, offset, 0.0)
        };
        (0..ranks).map(from).sum()
    };
    let wrong = match kind {
        Collective::Reduce if comm.rank() != ROOT => Ok(0),
        Collective::AllReduce | Collective::Reduce => reduced(0),
        Collective::ReduceScatter => reduced(own),
        Collective::AllGather => gathered(0),
        Collective::Broadcast => input_of(ROOT).count_wrong(stream, &output, 0, 0.0),
        Collective::SendReceive => input_of(timer.previous()).count_wrong(stream, &output, 0, 0.0),
        _ => gathered(own),
    }?;
    Ok(Measurement::new(time_us, wrong, comm.algorithm_for(kind, bytes)))
}

/// Zero, except where the switch sums in an order of its own: then two roundings of the largest possible sum.
fn tolerance(timer: &Timer<'_>) -> f64 {
    let ranks = timer.team.size() as f64;
    let epsilon = match timer.sweep.data_type {
        _ if !uses_multicast(timer) => 0.0,
        DataType::F16 => symgpu::f16::EPSILON.to_f64(),
        DataType::BF16 => symgpu::bf16::EPSILON.to_f64(),
        DataType::F32 => f64::from(f32::EPSILON) * ranks,
        _ => f64::EPSILON * ranks,
    };
    2.0 * epsilon * 1.5 * ranks
}
