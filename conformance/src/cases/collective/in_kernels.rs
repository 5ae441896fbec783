//! The device header's collectives among one block of each rank.

use super::failed::await_kernels;
use super::reference::{self, Values};
use crate::author::*;

const BLOCKS: u32 = 2;
/// The last warp is not whole, whatever a warp's size.
const THREADS: u32 = 72;

pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        on_team!(22, blocks_reduce_as_the_host_does).ranks_within(2..=3),
        on_team!(22, a_graph_replays_block_collectives_between_eager_ones).ranks(2),
        on_team!(22, two_objects_share_a_slot).ranks(2),
        on_team!(23, a_block_collective_times_out_and_hands_over_all_ones).ranks(2).expects_timeouts(),
        on_team!(23, blocks_that_differ_in_their_reduction_are_a_mismatch).ranks(2),
        on_team!(23, blocks_that_differ_in_their_count_are_a_mismatch).ranks(2),
        on_team!(23, a_block_without_a_slot_fails_the_team).ranks(2),
        on_team!(23, a_block_with_too_many_threads_fails_the_team).ranks(2),
    ];
    // Five are more than a thread takes in one group.
    for ranks in [1, 5] {
        cases.push(
            Case::on_team(22, format!("a_team_of_{ranks}_has_block_collectives"), any_team).ranks(ranks),
        );
    }
    cases
}

struct Rig {
    module: Module,
    comm: BlockCommunicator,
    stream: Stream,
}

/// The buffers of one launch.
struct Trial {
    how: ReduceAs,
    count: usize,
    scatters: bool,
    threads: u32,
    output: Buffer<u8>,
    input: Buffer<u8>,
}

impl Rig {
    fn new(cx: &Context, team: &Team) -> Result<Self> {
        let module = team.agree(test_kernels!("in_kernels").load(team.device()))?;
        Ok(Self { module, comm: BlockCommunicator::new(team, BLOCKS, THREADS)?, stream: cx.stream()? })
    }

    fn trial(&self, how: ReduceAs, count: usize, scatters: bool) -> Result<Trial> {
        let bytes = BLOCKS as usize * count * how.data_type().size();
        let pieces = if scatters { self.comm.team().size() } else { 1 };
        let (output, input) = (self.stream.zeros(bytes)?, self.stream.zeros(bytes * pieces)?);
        Ok(Trial { how, count, scatters, threads: THREADS, output, input })
    }

    fn launch(&self, stream: &Stream, trial: &Trial, blocks: u32) -> Result<()> {
        let kernel = self.module.kernel(&format!("{}_{}", trial.how.reduce(), trial.how.data_type()))?;
        let arguments: [&dyn Argument; _] =
            [&self.comm, &trial.output, &trial.input, &trial.count, &u32::from(trial.scatters)];
        // SAFETY: the buffers have a part for each of BLOCKS blocks, and no more are launched.
        unsafe { stream.launch(&kernel, Launch::new(blocks, trial.threads), &arguments) }
    }

    /// Gives the trial new input, has `run` queue it, and compares the result with the host's.
    fn check(
        &self,
        cx: &Context,
        key: u64,
        trial: &mut Trial,
        run: impl FnOnce(&Trial) -> Result<()>,
    ) -> Verdict {
        let (team, data_type, mut rng) = (self.comm.team(), trial.how.data_type(), cx.rng(key));
        let values = if key.is_multiple_of(3) { Values::Special } else { Values::Ordinary };
        let inputs =
            Vec::from_iter((0..team.size()).map(|_| {
                reference::input(&mut rng, data_type, values, trial.input.len() / data_type.size())
            }));
        self.stream.write(&mut trial.input, &inputs[team.rank()])?;
        run(trial)?;
        let piece = trial.count * data_type.size();
        let of_block = |block: usize| {
            let start = if trial.scatters { block * team.size() + team.rank() } else { block } * piece;
            reference::reduce(trial.how, &Vec::from_iter(inputs.iter().map(|input| &input[start..][..piece])))
        };
        let mut results =
            [self.stream.download(&trial.output)?, (0..BLOCKS as usize).flat_map(of_block).collect()];
        results.iter_mut().for_each(|bytes| reference::unify_nans(data_type, bytes));
        expect_same(&results[0], &results[1])
            .map_err(|stop| stop.within(format_args!("{:?} of {}", trial.how, trial.count)))
    }

    fn reduce(&self, cx: &Context, key: u64, mut trial: Trial) -> Verdict {
        self.check(cx, key, &mut trial, |trial| self.launch(&self.stream, trial, BLOCKS))
    }

    /// A small block needs several tiles.
    fn gather(&self, cx: &Context, count: usize) -> Verdict {
        let (team, stream) = (self.comm.team(), &self.stream);
        let part =
            |block: usize, rank: usize| cx.random_for::<u32>((block * team.size() + rank) as u64, count);
        let input = stream.upload(&[part(0, team.rank()), part(1, team.rank())].concat())?;
        let output = stream.zeros::<u32>(input.len() * team.size())?;
        let launch = Launch::new_3d([BLOCKS, 1, 1], [4, 5, 1]);
        // SAFETY: the buffers have a part for each block, of at most 256 elements for each rank.
        unsafe {
            stream.launch(&self.module.kernel("gather")?, launch, &[&self.comm, &output, &input, &count])
        }?;
        let expected = (0..2).flat_map(|block| (0..team.size()).flat_map(move |rank| part(block, rank)));
        expect_same(&stream.download(&output)?, &Vec::from_iter(expected))
    }
}

fn sum() -> ReduceAs {
    Reduce::Sum.on(DataType::BF16)
}

/// The counts take one hop and two, and several tiles. An odd one puts the second block's part off its alignment.
fn blocks_reduce_as_the_host_does(cx: &Context, team: Team) -> Verdict {
    let (rig, mut keys) = (Rig::new(cx, &team)?, 0..);
    for how in [sum(), Reduce::Mean.on(DataType::F32), Reduce::Max.on(DataType::I64)] {
        let tile = THREADS as usize * 16 / how.data_type().size();
        let calls = [
            (0, false),
            (tile, false),
            (cx.scale(4, 99) * tile + 3, false),
            (cx.scale(1, 99) * tile + 1, true),
        ];
        for ((count, scatters), key) in calls.into_iter().zip(&mut keys) {
            rig.reduce(cx, key, rig.trial(how, count, scatters)?)?;
        }
    }
    [0, 201, 8].into_iter().try_for_each(|count| rig.gather(cx, count))
}

fn any_team(cx: &Context, team: Team) -> Verdict {
    let rig = Rig::new(cx, &team)?;
    for (key, (count, scatters)) in (1..).zip([(9, false), (600, false), (9, true)]) {
        rig.reduce(cx, key, rig.trial(sum(), count, scatters)?)?;
    }
    rig.gather(cx, 9)
}

/// The eager launches have smaller blocks, and one rank is late now and then.
fn a_graph_replays_block_collectives_between_eager_ones(cx: &Context, team: Team) -> Verdict {
    let rig = Rig::new(cx, &team)?;
    let mut captured = rig.trial(sum(), 700, false)?;
    let graph =
        rig.stream.capture(|stream| (0..3).try_for_each(|_| rig.launch(stream, &captured, BLOCKS)))?;
    team.host_barrier()?;
    for key in 0..cx.scale(4, 200) {
        if key % 23 == 1 && team.rank() == 1 {
            cx.pause();
        }
        rig.check(cx, key, &mut captured, |_| rig.stream.replay(&graph))?;
        rig.reduce(
            cx,
            key,
            Trial { threads: 5, ..rig.trial(sum(), [30, 90][key as usize % 2], key % 4 == 2)? },
        )?;
    }
    Ok(())
}

fn two_objects_share_a_slot(cx: &Context, team: Team) -> Verdict {
    let (rig, numbers) = (Rig::new(cx, &team)?, || (0..8 * THREADS).map(|index| index as f32));
    let packs = rig.stream.upload(&Vec::from_iter(numbers().map(|number| number + team.rank() as f32)))?;
    // SAFETY: the buffer has two packs of four for each thread.
    unsafe {
        rig.stream.launch(&rig.module.kernel("two_objects")?, Launch::new(1, THREADS), &[&rig.comm, &packs])
    }?;
    expect_same(&rig.stream.download(&packs)?, &Vec::from_iter(numbers().map(|number| 2.0 * number + 1.0)))
}

/// Rank 1 never comes. The second launch finds the team failed.
fn a_block_collective_times_out_and_hands_over_all_ones(cx: &Context, team: Team) -> Verdict {
    let rig = Rig::new(cx, &team)?;
    if team.rank() == 1 {
        cx.platform().wait_for(&"the team to fail", TIMEOUT, || Ok(team.check().err()))?;
        return Ok(());
    }
    let trials = [rig.trial(sum(), 700, false)?, rig.trial(sum(), 9, true)?];
    let hold = Hold::new(&rig.stream)?;
    team.with_timeout(Duration::from_millis(50), || {
        trials.iter().try_for_each(|trial| rig.launch(&rig.stream, trial, BLOCKS))
    })?;
    let done = rig.stream.record()?;
    hold.release();
    await_kernels(cx, &team, &done, ErrorKind::Timeout)?;
    team.check().unwrap_err().mentions(&["rank 1"])?;
    trials.iter().try_for_each(|Trial { output, .. }| {
        // SAFETY: the trial outlives this alias, which can be read after the team has failed.
        let alias = unsafe { team.device().raw_view::<u8>(output.view().address(), output.len()) }?;
        expect_same(&cx.stream()?.download(&alias)?, &vec![0xff; output.len()])
    })
}

fn blocks_that_differ_in_their_reduction_are_a_mismatch(cx: &Context, team: Team) -> Verdict {
    let rig = Rig::new(cx, &team)?;
    let trial = rig.trial([sum(), Reduce::Mean.on(DataType::F32)][team.rank()], 9, false)?;
    let outcome = rig.launch(&rig.stream, &trial, BLOCKS).and_then(|()| rig.stream.synchronize());
    outcome.fails_with(ErrorKind::Mismatch)?.mentions(&["element type"])
}

/// Both counts fit one tile, so the ranks exchange equally many packs.
fn blocks_that_differ_in_their_count_are_a_mismatch(cx: &Context, team: Team) -> Verdict {
    let rig = Rig::new(cx, &team)?;
    let trial = rig.trial(sum(), 100 + 16 * team.rank(), false)?;
    let outcome = rig.launch(&rig.stream, &trial, BLOCKS).and_then(|()| rig.stream.synchronize());
    outcome.fails_with(ErrorKind::Mismatch)?.mentions(&["count"])
}

fn a_block_with_too_many_threads_fails_the_team(cx: &Context, team: Team) -> Verdict {
    let rig = Rig::new(cx, &team)?;
    let outcome = rig
        .trial(sum(), 9, false)
        .and_then(|trial| rig.launch(&rig.stream, &Trial { threads: 129, ..trial }, BLOCKS));
    outcome
        .and_then(|()| rig.stream.synchronize())
        .fails_with(ErrorKind::InvalidArgument)?
        .mentions(&["129 threads"])
}

fn a_block_without_a_slot_fails_the_team(cx: &Context, team: Team) -> Verdict {
    BlockCommunicator::new(&team, 0, 32).fails_with(ErrorKind::InvalidArgument)?;
    BlockCommunicator::new(&team, 1, 32 + team.rank() as u32).fails_with(ErrorKind::Mismatch)?;
    let rig = Rig { comm: BlockCommunicator::new(&team, 1, THREADS)?, ..Rig::new(cx, &team)? };
    let outcome = rig.trial(sum(), 9, false).and_then(|trial| rig.launch(&rig.stream, &trial, BLOCKS));
    outcome
        .and_then(|()| rig.stream.synchronize())
        .fails_with(ErrorKind::InvalidArgument)?
        .mentions(&["slot 1", "BlockCommunicator::new"])
}
