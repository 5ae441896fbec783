//! Wrong arguments, ranks that disagree, and ranks that do not come.

use crate::author::*;

/// What a rank has for a call on which rank 1 is to differ.
struct Scene {
    comm: Communicator,
    stream: Stream,
    buffers: [SymmetricBuffer<f32>; 2],
    is_odd: bool,
}

type Call = fn(&mut Scene) -> Result<()>;

const LEN: usize = 2400;

/// The name of a case, a word of its error, and the call.
const DISAGREEMENTS: [(&str, &str, Call); 13] = [
    ("the_call", "collective", |s| match s.is_odd {
        true => s.comm.barrier(&s.stream),
        false => s.comm.all_reduce_in_place(&s.stream, &mut s.buffers[0].slice_mut(..8)?, Reduce::Sum),
    }),
    ("a_small_count", "count", |s| {
        let len = if s.is_odd { 0 } else { 8 };
        s.comm.all_reduce_in_place(&s.stream, &mut s.buffers[0].slice_mut(..len)?, Reduce::Sum)
    }),
    ("a_large_count", "count", |s| {
        let len = if s.is_odd { 8 } else { LEN };
        let comm = s.comm.using(Algorithm::OneShot)?;
        comm.all_reduce_in_place(&s.stream, &mut s.buffers[0].slice_mut(..len)?, Reduce::Sum)
    }),
    ("the_type", "type", |s| {
        let sum = Reduce::Sum.on(if s.is_odd { DataType::I32 } else { DataType::F32 });
        s.comm.all_reduce_in_place(&s.stream, &mut s.buffers[0].slice_mut(..8)?.into_bytes(), sum)
    }),
    ("the_type_of_a_broadcast", "type", |s| match s.is_odd {
        true => s.comm.broadcast_in_place(&s.stream, &mut s.stream.zeros::<f16>(8)?, 0),
        false => s.comm.broadcast_in_place(&s.stream, &mut s.stream.zeros::<bf16>(8)?, 0),
    }),
    ("the_type_of_a_large_gather", "type", |s| {
        let (comm, len) = (s.comm.using(Algorithm::OneShot)?, LEN * s.comm.size());
        match s.is_odd {
            true => comm.all_gather_in_place(&s.stream, &mut s.stream.zeros::<i16>(len)?),
            false => comm.all_gather_in_place(&s.stream, &mut s.stream.zeros::<u16>(len)?),
        }
    }),
    ("the_type_of_a_message", "type", |s| {
        match s.comm.rank() {
            0 => s.comm.send(&s.stream, &s.buffers[0].slice(..8)?, 1)?,
            1 => s.comm.receive(&s.stream, &mut s.stream.zeros::<u32>(8)?, 0)?,
            _ => {}
        }
        s.comm.barrier(&s.stream)
    }),
    ("the_reduction", "reduction", |s| {
        let reduce = if s.is_odd { Reduce::Mean } else { Reduce::Sum };
        s.comm.all_reduce_in_place(&s.stream, &mut s.buffers[0].slice_mut(..8)?, reduce)
    }),
    ("the_root", "root", |s| {
        s.comm.broadcast_in_place(&s.stream, &mut s.buffers[0].slice_mut(..8)?, s.is_odd.into())
    }),
    ("the_algorithm", "algorithm", |s| {
        let comm = s.comm.using(if s.is_odd { Algorithm::TwoShot } else { Algorithm::Packets })?;
        comm.all_reduce_in_place(&s.stream, &mut s.buffers[0].slice_mut(..8)?, Reduce::Sum)
    }),
    ("the_symmetric_buffer", "buffer", |s| {
        let comm = s.comm.using(Algorithm::TwoShot)?;
        comm.all_reduce_in_place(&s.stream, &mut s.buffers[usize::from(s.is_odd)], Reduce::Sum)
    }),
    ("whether_the_buffer_is_symmetric", "buffer", |s| {
        let mut ordinary = s.stream.zeros(8)?;
        let mut buffer = if s.is_odd { ordinary.view_mut() } else { s.buffers[0].slice_mut(..8)? };
        s.comm.all_reduce_in_place(&s.stream, &mut buffer, Reduce::Sum)
    }),
    ("the_length_of_a_message", "count", |s| {
        let (rank, ranks) = (s.comm.rank(), s.comm.size());
        let [output, input] = &mut s.buffers;
        let mut output = output.slice_mut(..if s.is_odd { LEN - 1 } else { LEN })?;
        s.comm.send_receive(&s.stream, &mut output, (rank + ranks - 1) % ranks, input, (rank + 1) % ranks)?;
        s.comm.barrier(&s.stream)
    }),
];

pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        on_team!(11, wrong_arguments_are_refused_and_change_nothing),
        on_team!(11, wrong_options_give_every_rank_an_error),
        on_team!(13, a_late_rank_fails_the_team_for_good).ranks(2).expects_timeouts().unchecked(),
    ];
    for (what, word, call) in DISAGREEMENTS {
        let body = move |cx: &Context, team: Team| disagree(cx, &team, word, call);
        cases.push(Case::on_team(12, format!("ranks_disagree_on_{what}"), body).ranks_within(2..=3));
    }
    let waits: [(&str, Call); 4] = [
        ("packets", |s| {
            s.comm.all_reduce_in_place(&s.stream, &mut s.buffers[0].slice_mut(..8)?, Reduce::Sum)
        }),
        ("one_shot", |s| {
            s.comm.using(Algorithm::OneShot)?.all_reduce_in_place(&s.stream, &mut s.buffers[0], Reduce::Sum)
        }),
        ("a_send", |s| s.comm.send(&s.stream, &s.buffers[0], 1)),
        ("a_receive", |s| s.comm.receive(&s.stream, &mut s.buffers[0], 1)),
    ];
    for (what, call) in waits {
        cases.push(
            Case::on_team(13, format!("an_abort_ends_{what}"), move |cx, team| abort(cx, &team, call))
                .ranks(2),
        );
    }
    cases
}

impl Scene {
    fn new(cx: &Context, team: &Team) -> Verdict<Self> {
        let (comm, stream) = (Communicator::new(team)?, cx.stream()?);
        Ok(Self { comm, stream, buffers: [team.zeros(LEN)?, team.zeros(LEN)?], is_odd: team.rank() == 1 })
    }

    fn call_and_wait(&mut self, call: Call) -> Result<()> {
        call(self)?;
        self.stream.synchronize()
    }
}

fn disagree(cx: &Context, team: &Team, word: &str, call: Call) -> Verdict {
    let mut scene = Scene::new(cx, team)?;
    team.host_barrier()
        .or_else(|error| if error.kind() == ErrorKind::Mismatch { Ok(()) } else { Err(error) })?;
    scene.call_and_wait(call).fails_with(ErrorKind::Mismatch)?.mentions(&["rank 1", word])
}

fn abort(cx: &Context, team: &Team, call: Call) -> Verdict {
    let mut scene = Scene::new(cx, team)?;
    if team.rank() == 0 {
        call(&mut scene)?;
    }
    let all_queued = team.host_barrier();
    if team.rank() == 1 {
        all_queued?;
        cx.pause();
        team.abort("the case says so");
        return Ok(());
    }
    scene.stream.synchronize().fails_with(ErrorKind::Aborted)?.mentions(&["rank 1", "the case says so"])?;
    scene.comm.barrier(&scene.stream).fails_with(ErrorKind::Aborted)?;
    // The device is still good.
    let stream = cx.stream()?;
    expect_same(&stream.download(&stream.upload(&[5_u8])?)?, &[5])
}

fn a_late_rank_fails_the_team_for_good(cx: &Context, team: Team) -> Verdict {
    let mut scene = Scene::new(cx, &team)?;
    let call: Call =
        |s| s.comm.all_reduce_in_place(&s.stream, &mut s.buffers[0].slice_mut(..8)?, Reduce::Sum);
    if scene.is_odd {
        let failure = || Ok(team.check().err());
        cx.platform().wait_for(&"rank 0 to give up", TIMEOUT, failure)?;
    } else {
        team.set_timeout(Duration::from_millis(50));
    }
    scene.call_and_wait(call).fails_with(ErrorKind::Timeout)?.mentions(&["rank 1"])?;
    scene.call_and_wait(call).fails_with(ErrorKind::Timeout)?;
    Ok(())
}

fn wrong_arguments_are_refused_and_change_nothing(cx: &Context, team: Team) -> Verdict {
    let (comm, stream) = (Communicator::new(&team)?, &cx.stream()?);
    let (rank, ranks) = (team.rank(), team.size());
    let len = 2 * ranks + 1;
    let (input, mut output) = (stream.upload(&vec![1_u32; len])?, stream.upload(&vec![2_u32; len])?);
    let refused =
        |result: Result<()>, words: &[&str]| result.fails_with(ErrorKind::InvalidArgument)?.mentions(words);

    refused(
        comm.all_reduce(stream, &mut output, &input.slice(1..)?, Reduce::Sum),
        &["all_reduce", "input", "output"],
    )?;
    refused(comm.all_gather(stream, &mut output.slice_mut(..ranks)?, &input.slice(..2)?), &["input has 2"])?;
    refused(comm.all_to_all(stream, &mut output, &input), &["divide"])?;
    refused(comm.reduce_scatter_in_place(stream, &mut output, Reduce::Sum), &["divide"])?;
    refused(comm.broadcast_in_place(stream, &mut output, ranks), &["root"])?;
    refused(comm.reduce(stream, &mut output, &input, Reduce::Sum, usize::MAX), &["root"])?;
    refused(
        comm.all_reduce_in_place(stream, &mut output.view_mut().into_bytes(), Reduce::Sum.on(DataType::F64)),
        &["whole"],
    )?;
    refused(comm.send(stream, &input, ranks), &["rank"])?;
    refused(comm.send(stream, &input, rank), &["itself"])?;
    refused(comm.receive(stream, &mut output, rank), &["itself"])?;
    let apart: Vec<_> = (0..ranks).map(|peer| peer..peer + 1).collect();
    refused(comm.all_to_all_v(stream, &mut output, &apart[1..], &input, &apart), &["ranges"])?;
    refused(comm.all_to_all_v(stream, &mut output, &vec![0..1; ranks], &input, &apart), &["overlap"])?;
    refused(comm.all_to_all_v(stream, &mut output, &apart, &input, &vec![0..len + 1; ranks]), &["bounds"])?;
    if let Ok(other) = cx.other_device() {
        refused(comm.barrier(&cx.stream_on(&other)?), &["device"])?;
        refused(comm.all_reduce(stream, &mut output, &other.alloc(len)?, Reduce::Sum), &["device"])?;
    }

    expect_same(&stream.download(&output)?, &vec![2; len])?;
    comm.all_reduce(stream, &mut output, &input, Reduce::Sum)?;
    expect_same(&stream.download(&output)?, &vec![ranks as u32; len])
}

fn wrong_options_give_every_rank_an_error(cx: &Context, team: Team) -> Verdict {
    let with = |options| Communicator::with_options(&team, options);
    let options = CommunicatorOptions::new;
    with(options().deterministic(team.rank() == 1))
        .fails_with(ErrorKind::Mismatch)?
        .mentions(&["rank 1", "deterministic"])?;
    with(options().scratch_bytes(usize::MAX / 2))
        .fails_with(ErrorKind::InvalidArgument)?
        .mentions(&["scratch"])?;
    with(options().max_blocks(0)).fails_with(ErrorKind::InvalidArgument)?;
    let stream = cx.stream()?;
    with(options())?.barrier(&stream)?;
    Ok(stream.synchronize()?)
}
