//! Finding the fastest choice of algorithm and blocks for each collective, kind of buffer and size.

use symgpu::{
    AsViewMut, BufferKind, Choice, Collective, Communicator, Error, ErrorKind, Result, Stream, Team, Tuning,
};

use super::timer::Timer;
use super::{Op, Sweep, collective};

const SMALLEST: u64 = 1 << 10;
/// A choice must save this share of the built-in one's time, twice in a row, or the difference may be noise.
const MARGIN: f64 = 0.03;
/// A timed round moves about this many bytes.
const ROUND_BYTES: u64 = 32 << 20;

/// The outcome for one collective, kind of buffer and size.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuned {
    /// The collective.
    pub collective: Collective,
    /// The kind of its buffers.
    pub kind: BufferKind,
    /// The size of a rank's larger buffer.
    pub bytes: u64,
    /// The fastest choice.
    pub choice: Choice,
    /// Microseconds for one call with it.
    pub time_us: f64,
    /// Microseconds for one call with the built-in choice.
    pub built_in_us: f64,
}

/// Times every choice at each power of two up to `largest` bytes, and saves the fastest in the cache. Collective.
///
/// All ranks see the same times, and so make the same table. Nothing is saved if a chosen result is wrong.
pub fn tune(team: &Team, largest: u64, mut on_row: impl FnMut(Tuned)) -> Result<()> {
    let (stream, comm, mut table) = (team.device().stream()?, Communicator::new(team)?, Tuning::new());
    for &collective in Tuning::COLLECTIVES {
        for &kind in BufferKind::ALL.iter() {
            let sizes = std::iter::successors(Some(SMALLEST), |size| size.checked_mul(2));
            for size in sizes.take_while(|&size| size <= largest) {
                let row = tune_size(team, &stream, &comm, (collective, kind, size))?;
                if row.time_us < row.built_in_us {
                    table.set(collective, kind, size as usize, row.choice);
                }
                on_row(row);
            }
        }
    }
    comm.save_tuning(&table)
}

fn tune_size(
    team: &Team,
    stream: &Stream,
    comm: &Communicator,
    call: (Collective, BufferKind, u64),
) -> Result<Tuned> {
    let (collective, kind, size) = call;
    let mut sweep = Sweep::new(Op::Collective(collective), Vec::new());
    // Graphs leave out the host's time, which no choice changes.
    (sweep.graph, sweep.warmups) = (true, 0);
    sweep.iterations = Some(if is_mock(team) { 1 } else { (ROUND_BYTES / size).clamp(2, 40) as u32 });
    let bytes = sweep.usable(size, team.size());
    let timer = Timer::new(&sweep, team, stream, bytes);
    let (output, input) = collective::lengths(collective, bytes as usize, team.size());
    match kind {
        BufferKind::Symmetric => {
            choose(&timer, comm, (collective, kind, bytes), team.alloc(output)?, team.alloc(input)?)
        }
        _ => {
            let alloc = |bytes| team.agree(team.device().alloc(bytes));
            choose(&timer, comm, (collective, kind, bytes), alloc(output)?, alloc(input)?)
        }
    }
}

fn choose<B: AsViewMut<u8>>(
    timer: &Timer<'_>,
    comm: &Communicator,
    (collective, kind, bytes): (Collective, BufferKind, u64),
    mut output: B,
    mut input: B,
) -> Result<Tuned> {
    collective::prepare(timer, &mut output, &mut input)?;
    let time = |choice: Choice, output: &mut B| {
        collective::time(timer, &comm.with_choice(choice)?, collective, output, &input)
    };
    let mut timed = Vec::new();
    for choice in comm.choices(collective, kind, bytes as usize) {
        timed.push((choice, time(choice, &mut output)?));
    }
    // The mock's times are noise, and a table made of them would change what a seed replays.
    let (mut built_in, mut best) = (timed[0], if is_mock(timer.team) { timed[0] } else { fastest(&timed) });
    if best.0 != built_in.0 {
        built_in.1 = time(built_in.0, &mut output)?;
    }
    // The last timing is also the one whose result is checked.
    timer.stream.fill(&mut output, collective::POISON)?;
    best.1 = time(best.0, &mut output)?;
    let wrong = collective::count_wrong(timer, collective, &output, bytes as usize, true)?;
    if timer.team.all_gather(wrong)?.into_iter().any(|wrong| wrong > 0) {
        let cause = format!("{collective} of {bytes} bytes is wrong with {}; run `symgpu check`", best.0);
        return Err(Error::new(ErrorKind::CheckFailed, cause).during("tune"));
    }
    let (choice, time_us) = if best.0 == built_in.0 { built_in } else { fastest(&[built_in, best]) };
    Ok(Tuned { collective, kind, bytes, choice, time_us, built_in_us: built_in.1 })
}

fn is_mock(team: &Team) -> bool {
    team.platform().backend().inspector().is_some()
}

/// The first entry, unless another beats it by the margin.
fn fastest<T: Copy>(timed: &[(T, f64)]) -> (T, f64) {
    let clear_wins = timed.iter().filter(|(_, time)| *time < timed[0].1 * (1.0 - MARGIN));
    *clear_wins.min_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or(&timed[0])
}

#[cfg(test)]
mod tests {
    use super::fastest;

    #[test]
    fn the_built_in_choice_stays_unless_it_is_clearly_beaten() {
        assert_eq!(fastest(&[('a', 10.0), ('b', 9.8), ('c', 12.0)]).0, 'a');
        assert_eq!(fastest(&[('a', 10.0), ('b', 9.5), ('c', 9.0)]).0, 'c');
    }
}
