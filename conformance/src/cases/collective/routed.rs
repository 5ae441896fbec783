//! The all-to-all-v whose counts are on the device.

use super::failed::await_kernels;
use super::results::LEAST_SCRATCH;
use crate::author::*;

/// Elements on both sides of an output that must stay as they are.
const GUARD: usize = 8;
const UNTOUCHED: u8 = 0xa5;

pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        on_team!(20, one_graph_serves_any_routing).ranks_within(2..=3),
        Case::on_team(20, "without_spinning_one_graph_serves_any_routing", one_graph_serves_any_routing)
            .ranks(2)
            .team_options(|team| team.stream_waits(true)),
        on_team!(20, wrong_ranges_and_rows_are_refused).ranks(2),
        on_team!(20, outputs_of_different_lengths_are_a_mismatch).ranks(2),
        on_team!(21, a_rank_with_short_messages_stores_none_when_a_peer_overflows).ranks(2),
    ];
    // Nine are more than the first kernel takes at once.
    for ranks in [1, 9] {
        cases.push(
            Case::on_team(20, format!("a_team_of_{ranks}_routes_on_the_device"), any_team).ranks(ranks),
        );
    }
    for (name, rows, is_outside_input) in [
        ("a_short_overflow", 20, false),
        ("a_long_overflow", 9000, false),
        ("rows_outside_the_input", 9000, true),
    ] {
        let body = move |cx: &Context, team: Team| stays_in_bounds(cx, &team, rows, is_outside_input);
        cases.push(Case::on_team(21, format!("routing_fails_the_team_for_{name}"), body).ranks(2));
    }
    cases
}

/// The buffers of a call, with `rows` rows of `row_len` bytes in the input and the output.
struct Rig {
    comm: Communicator,
    stream: Stream,
    row_len: usize,
    rows: usize,
    input: Buffer<u8>,
    outputs: (Buffer<u8>, SymmetricBuffer<u8>),
    is_symmetric: bool,
    to_each: Buffer<RowRange>,
    from_each: Buffer<RowRange>,
}

impl Rig {
    fn new(
        cx: &Context,
        comm: &Communicator,
        rows: usize,
        row_len: usize,
        is_symmetric: bool,
    ) -> Result<Self> {
        let (stream, guarded) = (cx.stream()?, rows * row_len + 2 * GUARD);
        Ok(Self {
            input: stream.alloc(rows * row_len)?,
            outputs: (stream.alloc(guarded)?, comm.team().alloc(guarded)?),
            to_each: stream.alloc(comm.size())?,
            from_each: stream.alloc(comm.size())?,
            comm: comm.clone(),
            stream,
            row_len,
            rows,
            is_symmetric,
        })
    }

    fn output(&mut self) -> ViewMut<'_, u8> {
        if self.is_symmetric { self.outputs.1.view_mut() } else { self.outputs.0.view_mut() }
    }

    fn enqueue(&mut self, stream: &Stream) -> Result<()> {
        let inner = GUARD..GUARD + self.input.len();
        let mut output = if self.is_symmetric {
            self.outputs.1.slice_mut(inner)
        } else {
            self.outputs.0.slice_mut(inner)
        }?;
        self.comm.all_to_all_v_on_device(
            stream,
            &mut output,
            &mut self.from_each,
            &self.input,
            &self.to_each,
            self.row_len,
        )
    }

    /// Has `run` make a call in which each pair has nothing, a few rows, or nearly `most`. Those start anywhere.
    fn route(
        &mut self,
        cx: &Context,
        key: u64,
        run: impl FnOnce(&mut Self, &Stream) -> Result<()>,
    ) -> Verdict {
        let (rank, ranks, rows, row_len) = (self.comm.rank(), self.comm.size(), self.rows, self.row_len);
        let range = |from: usize, to: usize| {
            let (mut rng, most) = (cx.rng(key << 16 | (from * ranks + to) as u64), rows / ranks);
            let count = match key % 3 {
                // One rank fills another's whole output.
                0 => {
                    if (from, to) == (ranks - 1, 0) {
                        rows
                    } else {
                        0
                    }
                }
                1 => [0, rng.usize(..=most.min(3)), most - rng.usize(..=most / 8), most][rng.usize(..4)],
                _ => rng.usize(..=most.min(3)),
            };
            RowRange { start: rng.usize(..=rows - count) as u64, count: count as u64 }
        };
        let input = |rank: usize| cx.random_for::<u8>(key << 8 | rank as u64, rows * row_len);
        let (mut expected, mut from_each) = (vec![UNTOUCHED; GUARD], Vec::new());
        for (from, RowRange { start, count }) in (0..ranks).map(|from| (from, range(from, rank))) {
            from_each.push(RowRange { start: ((expected.len() - GUARD) / row_len) as u64, count });
            expected.extend(&input(from)[start as usize * row_len..][..count as usize * row_len]);
        }
        expected.resize(rows * row_len + 2 * GUARD, UNTOUCHED);

        let stream = self.stream.clone();
        stream.write(&mut self.input, &input(rank))?;
        stream.write(&mut self.to_each, &Vec::from_iter((0..ranks).map(|to| range(rank, to))))?;
        stream.fill(&mut self.output(), UNTOUCHED)?;
        run(self, &stream)?;
        expect_same(&stream.download(&self.from_each)?, &from_each)?;
        expect_same(&stream.download(&self.output())?, &expected)
    }
}

/// The long messages take several rounds through scratch memory. An all-reduce in between shares the mailboxes.
fn one_graph_serves_any_routing(cx: &Context, team: Team) -> Verdict {
    let small = CommunicatorOptions::new().scratch_bytes(LEAST_SCRATCH).max_blocks(2);
    let comm = Communicator::with_options(&team, cx.scale(small, CommunicatorOptions::new()))?;
    let long = cx.scale(36, 20_000);
    for (rows, row_len, is_symmetric) in [(90, 7, false), (long, 2048, true), (long, 2052, false)] {
        let mut rig = Rig::new(cx, &comm, rows, row_len, is_symmetric)?;
        let graph = rig.stream.clone().capture(|stream| rig.enqueue(stream))?;
        team.host_barrier()?;
        for key in 0..cx.scale(3, 6) {
            rig.route(cx, key, |_, stream| stream.replay(&graph))?;
        }
        let mut ones = rig.stream.upload(&[1_u32; 4])?;
        comm.all_reduce_in_place(&rig.stream, &mut ones, Reduce::Sum)?;
        rig.route(cx, 7, Rig::enqueue)?;
        expect_same(&rig.stream.download(&ones)?, &[team.size() as u32; 4])?;
    }
    Ok(())
}

fn any_team(cx: &Context, team: Team) -> Verdict {
    let comm = Communicator::with_options(&team, CommunicatorOptions::new().max_blocks(1))?;
    Rig::new(cx, &comm, 0, 1, false)?.route(cx, 0, Rig::enqueue)?;
    Rig::new(cx, &comm, 4 * team.size(), 300, false)?.route(cx, 1, Rig::enqueue)
}

fn wrong_ranges_and_rows_are_refused(cx: &Context, team: Team) -> Verdict {
    let mut rig = Rig::new(cx, &Communicator::new(&team)?, 6, 4, false)?;
    let (comm, stream, mut output) = (&rig.comm, &rig.stream, rig.stream.alloc::<u8>(24)?);
    for (ranges, row_len, words) in [(1, 4, "give 2 of each"), (2, 0, "whole rows"), (2, 5, "whole rows")] {
        let to_each = rig.to_each.slice(..ranges)?;
        comm.all_to_all_v_on_device(stream, &mut output, &mut rig.from_each, &rig.input, &to_each, row_len)
            .fails_with(ErrorKind::InvalidArgument)?
            .mentions(&[words])?;
    }
    rig.route(cx, 1, Rig::enqueue)
}

fn outputs_of_different_lengths_are_a_mismatch(cx: &Context, team: Team) -> Verdict {
    let (comm, stream) = (Communicator::new(&team)?, cx.stream()?);
    let (mut output, input) = (stream.alloc::<u8>(10 + 5000 * team.rank())?, stream.zeros::<u8>(10)?);
    comm.all_to_all_v_on_device(&stream, &mut output, &mut stream.alloc(2)?, &input, &stream.zeros(2)?, 1)
        .and_then(|()| stream.synchronize())
        .fails_with(ErrorKind::Mismatch)?
        .mentions(&["count"])
}

fn a_rank_with_short_messages_stores_none_when_a_peer_overflows(cx: &Context, team: Team) -> Verdict {
    let comm = Communicator::with_options(&team, CommunicatorOptions::new().max_blocks(4))?;
    let mut rig = Rig::new(cx, &comm, 9000, 1, false)?;
    let stream = rig.stream.clone();
    stream.fill(&mut rig.input, 1)?;
    stream.write(&mut rig.to_each, &[1000, 5000].map(|count| RowRange { start: 0, count }))?;
    // SAFETY: the rig outlives this alias, which can be read after the team has failed.
    let from_each = unsafe { team.device().raw_view::<RowRange>(rig.from_each.view().address(), 2) }?;
    let hold = Hold::new(&stream)?;
    rig.enqueue(&stream)?;
    let done = stream.record()?;
    team.host_barrier()?;
    hold.release();
    await_kernels(cx, &team, &done, ErrorKind::InvalidArgument)?;
    expect_same(&cx.stream()?.download(&from_each)?, &[RowRange::default(); 2])
}

/// Both ranks send rank 1 half of what its output holds, and rank 0 one row more, or from one row too far.
fn stays_in_bounds(cx: &Context, team: &Team, rows: usize, is_outside_input: bool) -> Verdict {
    let mut rig = Rig::new(
        cx,
        &Communicator::with_options(team, CommunicatorOptions::new().max_blocks(2))?,
        rows,
        1,
        true,
    )?;
    let (stream, half, extra) = (rig.stream.clone(), rows as u64 / 2, u64::from(team.rank() == 0));
    let range = match is_outside_input {
        true => RowRange { start: half + extra, count: half },
        false => RowRange { start: 0, count: half + extra },
    };
    stream.fill(&mut rig.input, 1)?;
    stream.fill(&mut rig.output(), UNTOUCHED)?;
    stream.write(&mut rig.to_each, &[RowRange::default(), range])?;
    stream.write(&mut rig.from_each, &[range; 2])?;
    // SAFETY: the rig outlives these aliases, which can be read after the team has failed.
    let (output, from_each) = unsafe {
        let from_each = team.device().raw_view::<RowRange>(rig.from_each.view().address(), 2)?;
        (team.device().raw_view::<u8>(rig.output().view().address(), rows + 2 * GUARD)?, from_each)
    };
    // Rank 0's kernel may fail the team at once, so both calls are queued before either runs.
    let hold = Hold::new(&stream)?;
    rig.enqueue(&stream)?;
    let done = stream.record()?;
    team.host_barrier()?;
    hold.release();
    if team.rank() == 0 {
        // Its own part can be complete before the failure is known.
        cx.platform().wait_for(&"the team to fail", TIMEOUT, || Ok(team.check().err()))?;
    }
    await_kernels(cx, team, &done, ErrorKind::InvalidArgument)?;
    let excess = (rows + 1).to_string();
    team.check().unwrap_err().mentions(&[if is_outside_input { "rank 0" } else { "rank 1" }, &excess])?;
    if team.rank() == 1 {
        let stream = cx.stream()?;
        expect_same(&stream.download(&from_each)?, &[RowRange::default(); 2])?;
        expect_same(
            &stream.download(&output)?,
            &[&[UNTOUCHED; GUARD], &vec![0xff; rows][..], &[UNTOUCHED; GUARD]].concat(),
        )?;
    }
    Ok(())
}
