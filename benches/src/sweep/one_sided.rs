//! Timing and checking what needs no communicator.

use symgpu::{OneSided, Result, SignalOp};

use super::Measurement;
use super::collective::POISON;
use super::data::Sequence;
use super::timer::Timer;

fn waits(timer: &Timer<'_>) -> &'static str {
    if timer.team.may_spin() { "kernel" } else { "stream-wait" }
}

pub(super) fn team_barrier(timer: &Timer<'_>) -> Result<Measurement> {
    barrier(timer, || timer.team.barrier(timer.stream))
}

/// The check: rank 0 puts a word late, and every rank must see it after one more barrier.
pub(super) fn barrier(timer: &Timer<'_>, run_barrier: impl Fn() -> Result<()>) -> Result<Measurement> {
    let (team, stream) = (timer.team, timer.stream);
    let (inbox, message) = (team.zeros::<u64>(1)?, stream.upload(&[u64::MAX])?);
    let time_us = timer.time(&run_barrier)?;
    if team.rank() == 0 {
        team.platform().sleep(std::time::Duration::from_millis(5));
        (0..team.size()).try_for_each(|peer| team.put(stream, &inbox, &message, peer))?;
    }
    run_barrier()?;
    Ok(Measurement::new(time_us, (stream.download(&inbox)? != [u64::MAX]).into(), waits(timer)))
}

pub(super) fn put_signal(timer: &Timer<'_>, bytes: usize) -> Result<Measurement> {
    let (team, stream) = (timer.team, timer.stream);
    let (mut source, mut inbox, count) = (team.alloc(bytes)?, team.alloc(bytes)?, team.zeros::<u64>(1)?);
    let input_of = |rank| Sequence::input(timer.sweep.data_type, rank, bytes);
    input_of(team.rank()).write(stream, &mut source)?;
    stream.fill(&mut inbox, POISON)?;
    team.barrier(stream)?;
    let signal = count.signal(0)?;
    let time_us =
        timer.time(|| team.put_signal(stream, &inbox, &source, signal, SignalOp::Add(1), timer.next()))?;
    team.barrier(stream)?;
    let miscounted = u64::from(stream.download(&count)? != [timer.calls()]);
    let wrong = input_of(timer.previous()).count_wrong(stream, &inbox, 0, 0.0)? + miscounted;
    Ok(Measurement::new(time_us, wrong, "put"))
}

/// The check: the heap is no larger in the end than after the first allocation.
pub(super) fn heap_alloc(timer: &Timer<'_>, bytes: usize) -> Result<Measurement> {
    let team = timer.team;
    team.alloc::<u8>(bytes)?;
    let before = team.heap_usage();
    let time_us = timer.time(|| team.alloc::<u8>(bytes).map(drop))?;
    let after = team.heap_usage();
    Ok(Measurement::new(
        time_us,
        (after.reserved > before.reserved || after.in_use > before.in_use).into(),
        "heap",
    ))
}

pub(super) fn copy(timer: &Timer<'_>, bytes: usize) -> Result<Measurement> {
    let (team, stream) = (timer.team, timer.stream);
    let (mut from, mut to) = (team.agree(stream.alloc(bytes))?, team.agree(stream.alloc(bytes))?);
    let input = Sequence::input(timer.sweep.data_type, team.rank(), bytes);
    input.write(stream, &mut from)?;
    stream.fill(&mut to, POISON)?;
    let time_us = timer.time(|| stream.copy(&mut to, &from))?;
    Ok(Measurement::new(time_us, input.count_wrong(stream, &to, 0, 0.0)?, "driver"))
}
