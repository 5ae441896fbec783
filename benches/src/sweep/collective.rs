//! Timing and checking a collective.

use symgpu::{
    Algorithm, AsView, AsViewMut, BufferKind, Collective, Communicator, DataType, Error, Multicasting,
    Reduce, Result,
};

use super::data::Sequence;
use super::timer::Timer;
use super::{Measurement, one_sided};

pub(super) const ROOT: usize = 0;
/// All ones is a NaN in every float type.
pub(super) const POISON: u8 = 0xff;

/// The bytes of a rank's output and input, if the larger has `bytes`.
pub(super) fn lengths(kind: Collective, bytes: usize, ranks: usize) -> (usize, usize) {
    match kind {
        Collective::ReduceScatter => (bytes / ranks, bytes),
        Collective::AllGather => (bytes, bytes / ranks),
        _ => (bytes, bytes),
    }
}

pub(super) fn measure(
    timer: &Timer<'_>,
    comm: &Communicator,
    kind: Collective,
    bytes: usize,
) -> Result<Measurement> {
    let (team, (output, input)) = (timer.team, lengths(kind, bytes, comm.size()));
    if kind == Collective::Barrier {
        one_sided::barrier(timer, || comm.barrier(timer.stream))
    } else if timer.sweep.ordinary {
        let buffers = team.agree((|| Ok((team.device().alloc(output)?, team.device().alloc(input)?)))())?;
        measure_on(timer, comm, kind, buffers)
    } else if timer.sweep.algorithm == Algorithm::Multicast {
        measure_on(timer, comm, kind, (team.alloc_multicast(output)?, team.alloc_multicast(input)?))
    } else {
        measure_on(timer, comm, kind, (team.alloc(output)?, team.alloc(input)?))
    }
}

fn measure_on<B: AsViewMut<u8>>(
    timer: &Timer<'_>,
    comm: &Communicator,
    kind: Collective,
    (mut output, mut input): (B, B),
) -> Result<Measurement> {
    let bytes = output.view().len().max(input.view().len());
    prepare(timer, &mut output, &mut input)?;
    let time_us = time(timer, comm, kind, &mut output, &input)?;
    let in_rank_order = timer.sweep.algorithm != Algorithm::Multicast;
    let wrong = count_wrong(timer, kind, &output, bytes, in_rank_order)?;
    let buffers = if timer.sweep.ordinary { BufferKind::Ordinary } else { BufferKind::Symmetric };
    Ok(Measurement::new(time_us, wrong, comm.choice_for(kind, buffers, bytes).algorithm))
}

/// Queues filling the input with this rank's random data, and the output with poison.
pub(super) fn prepare<B: AsViewMut<u8>>(timer: &Timer<'_>, output: &mut B, input: &mut B) -> Result<()> {
    Sequence::input(timer.sweep.data_type, timer.team.rank(), input.view().len())
        .write(timer.stream, input)?;
    timer.stream.fill(output, POISON)
}

/// Microseconds for one call.
pub(super) fn time<B: AsViewMut<u8>>(
    timer: &Timer<'_>,
    comm: &Communicator,
    kind: Collective,
    output: &mut B,
    input: &B,
) -> Result<f64> {
    let (stream, reduction) = (timer.stream, timer.sweep.reduce.on(timer.sweep.data_type));
    let piece = input.view().len() / comm.size();
    let pieces: Vec<_> = (0..comm.size()).map(|rank| rank * piece..(rank + 1) * piece).collect();
    timer.time(|| match kind {
        Collective::AllReduce => comm.all_reduce(stream, output, input, reduction),
        Collective::ReduceScatter => comm.reduce_scatter(stream, output, input, reduction),
        Collective::Reduce => comm.reduce(stream, output, input, reduction, ROOT),
        Collective::AllGather => comm.all_gather(stream, output, input),
        Collective::Broadcast => comm.broadcast(stream, output, input, ROOT),
        Collective::AllToAll => comm.all_to_all(stream, output, input),
        Collective::AllToAllV => comm.all_to_all_v(stream, output, &pieces, input, &pieces),
        Collective::SendReceive => comm.send_receive(stream, output, timer.previous(), input, timer.next()),
        other => Err(Error::unsupported(format!("{other} has no benchmark"))),
    })
}

/// Compares every element of this rank's output with the host's result. A reduction `in_rank_order` must match
/// to the bit, and any other to within its rounding errors.
pub(super) fn count_wrong(
    timer: &Timer<'_>,
    kind: Collective,
    output: &impl AsView<u8>,
    bytes: usize,
    in_rank_order: bool,
) -> Result<u64> {
    let (stream, sweep, rank, ranks) = (timer.stream, timer.sweep, timer.team.rank(), timer.team.size());
    let (piece, input_of) = (bytes / ranks, |rank| Sequence::input(sweep.data_type, rank, bytes));
    let reduced = |offset| {
        let tolerance = if in_rank_order { 0.0 } else { rounding_bound(timer) };
        Sequence::reduced(sweep.data_type, sweep.reduce, ranks, bytes)
            .count_wrong(stream, output, offset, tolerance)
    };
    let gathered = |offset| {
        let from = |source: usize| {
            let part = output.view().slice(source * piece..(source + 1) * piece)?;
            input_of(source).count_wrong(stream, &part, offset, 0.0)
        };
        (0..ranks).map(from).sum()
    };
    match kind {
        Collective::Reduce if rank != ROOT => Ok(0),
        Collective::AllReduce | Collective::Reduce => reduced(0),
        Collective::ReduceScatter => reduced(rank * piece),
        Collective::AllGather => gathered(0),
        Collective::Broadcast => input_of(ROOT).count_wrong(stream, output, 0, 0.0),
        Collective::SendReceive => input_of(timer.previous()).count_wrong(stream, output, 0, 0.0),
        _ => gathered(rank * piece),
    }
}

/// Half a unit in the last place of the largest possible result, for each step of either of two orders.
fn rounding_bound(timer: &Timer<'_>) -> f64 {
    let ranks = timer.team.size() as f64;
    let epsilon = match timer.sweep.data_type {
        DataType::F16 => symgpu::f16::EPSILON.to_f64(),
        DataType::BF16 => symgpu::bf16::EPSILON.to_f64(),
        DataType::F32 => f32::EPSILON.into(),
        _ => f64::EPSILON,
    };
    // The switch accumulates 16-bit floats in f32, so they are rounded only once. A peer may round at each step.
    let once = timer.sweep.peer.is_none() && timer.sweep.data_type.size() == 2;
    // No input is larger than 1.5.
    let largest = match timer.sweep.reduce {
        Reduce::Min | Reduce::Max => 0.0,
        Reduce::Product => 1.5f64.powf(ranks),
        _ => 1.5 * ranks,
    };
    epsilon * largest * if once { 2.0 } else { ranks }
}
