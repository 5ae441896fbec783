//! What a replay does, when, and what keeps its memory.

use symgpu_hal::extend::HostWords;
use symgpu_hal::raw::WordOp;

use crate::author::*;
use crate::cases::kernel::probes::Step;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(6, every_replay_runs_all_work_on_new_input),
        on_device!(6, graphs_of_one_stream_stay_apart),
        on_device!(6, word_operations_replay),
        on_device!(7, a_replay_takes_its_place_on_any_stream),
        on_device!(7, launches_of_one_graph_never_overlap),
        on_device!(8, a_graph_keeps_an_upload_from_a_temporary),
        on_device!(8, a_graph_keeps_its_pinned_memory_busy),
        on_device!(8, a_dropped_graph_finishes_its_launches),
        on_team!(9, a_rank_makes_graphs_and_streams_while_its_peer_waits).ranks(2),
    ]
}

fn a_rank_makes_graphs_and_streams_while_its_peer_waits(cx: &Context, team: Team) -> Verdict {
    const EACH: u32 = 50;
    const STEPS: usize = 8;
    let (stream, step) = (cx.stream()?, Step::load(cx.device())?);
    let (mut value, mut made) = (stream.zeros::<u32>(1)?, Vec::new());
    team.host_barrier()?;
    // Each rank takes a turn, while the other has run ahead into the barrier.
    for maker in 0..team.size() {
        if maker == team.rank() {
            cx.pause();
            for addend in 0..EACH {
                let graph =
                    stream.capture(|on| (0..STEPS).try_for_each(|_| step.queue(on, &mut value, addend)))?;
                stream.replay(&graph)?;
                made.push((graph, cx.stream()?));
            }
        }
        team.barrier(&stream)?;
        stream.synchronize()?;
        made.clear();
        team.host_barrier()?;
        team.platform().settle(TIMEOUT)?;
        team.host_barrier()?;
    }
    expect_same(&stream.download(&value)?, &Step::model(&[0], (0..EACH).flat_map(|addend| [addend; STEPS])))
}

fn every_replay_runs_all_work_on_new_input(cx: &Context) -> Verdict {
    let (stream, step) = (cx.stream()?, Step::load(cx.device())?);
    let (mut input, mut middle) = (stream.alloc(20)?, stream.alloc(20)?);
    let (mut staged, mut output) = (cx.device().pinned(20)?, stream.alloc(20)?);
    let graph = stream.capture(|stream| {
        stream.copy(&mut middle, &input)?;
        stream.fill(&mut input, 0)?;
        step.queue(stream, &mut middle, 1)?;
        step.queue(stream, &mut middle, 2)?;
        stream.copy(&mut staged, &middle)?;
        stream.copy(&mut output, &staged)
    })?;
    (0..100).try_for_each(|_| {
        let values = cx.random(20);
        stream.write(&mut input, &values)?;
        stream.replay(&graph)?;
        expect_same(&stream.download(&output)?, &Step::model(&values, [1, 2]))?;
        expect_same(&stream.download(&input)?, &[0; 20])
    })
}

fn graphs_of_one_stream_stay_apart(cx: &Context) -> Verdict {
    let (stream, step, start) = (cx.stream()?, Step::load(cx.device())?, cx.random(20));
    let mut values = stream.upload(&start)?;
    let capture = |addend| stream.capture(|stream| step.queue(stream, &mut values, addend));
    let (graphs, order) = ((0..3).map(capture).collect::<Result<Vec<_>>>()?, [2, 0, 0, 1, 2, 1]);
    order.iter().try_for_each(|&index| stream.replay(&graphs[index as usize]))?;
    expect_same(&stream.download(&values)?, &Step::model(&start, order))
}

/// A graph that stores 1 in word 1, waits for word 0 to be 1, clears that, and clears word 1.
fn gated_graph(stream: &Stream, words: &HostWords) -> Result<Graph> {
    let (gate, inside) = (words.address(0), words.address(1));
    let ops = [
        WordOp::Write(inside, 1),
        WordOp::WaitEqual(gate, 1),
        WordOp::Write(gate, 0),
        WordOp::Write(inside, 0),
    ];
    stream.capture(|stream| ops.iter().try_for_each(|&op| queue_word_ops(stream, words, &[op])))
}

fn await_word(cx: &Context, words: &HostWords, index: usize, value: u64) -> Result<()> {
    cx.platform()
        .wait_for(&"a graph to write a word", TIMEOUT, || Ok((words.load(index) == value).then_some(())))
}

fn word_operations_replay(cx: &Context) -> Verdict {
    let (stream, words) = (cx.stream()?, HostWords::new(cx.device(), 2)?);
    let graph = gated_graph(&stream, &words)?;
    for _ in 0..3 {
        stream.replay(&graph)?;
        let end = Marker::new(&stream)?;
        await_word(cx, &words, 1, 1)?;
        cx.pause();
        let early = end.is_passed();
        words.store(0, 1);
        assert!(!early, "the graph's wait did not hold its stream");
        stream.synchronize()?;
        expect_same(&[words.load(0), words.load(1)], &[0, 0])?;
    }
    Ok(())
}

fn a_replay_takes_its_place_on_any_stream(cx: &Context) -> Verdict {
    let (home, other, step, start) = (cx.stream()?, cx.stream()?, Step::load(cx.device())?, cx.random(20));
    let mut values = other.upload(&start)?;
    other.synchronize()?;
    let graph = home.capture(|home| step.queue(home, &mut values, 2))?;
    let hold = Hold::new(&other)?;
    step.queue(&other, &mut values, 1)?;
    other.replay(&graph)?;
    step.queue(&other, &mut values, 3)?;
    cx.pause();
    hold.release();
    expect_same(&other.download(&values)?, &Step::model(&start, [1, 2, 3]))
}

fn launches_of_one_graph_never_overlap(cx: &Context) -> Verdict {
    let (streams, step) = ([cx.stream()?, cx.stream()?], Step::load(cx.device())?);
    let start = cx.random(cx.scale(64, 1 << 20));
    let mut values = streams[0].upload(&start)?;
    streams[0].synchronize()?;
    let graph =
        streams[0].capture(|stream| (1..4).try_for_each(|addend| step.queue(stream, &mut values, addend)))?;
    let holds = [Hold::new(&streams[0])?, Hold::new(&streams[1])?];
    (0..6).try_for_each(|launch| streams[launch % 2].replay(&graph))?;
    drop(holds);
    streams[1].synchronize()?;
    expect_same(&streams[0].download(&values)?, &Step::model(&start, (1..4).cycle().take(18)))
}

fn a_graph_keeps_an_upload_from_a_temporary(cx: &Context) -> Verdict {
    let (stream, step, values) = (cx.stream()?, Step::load(cx.device())?, cx.random::<u32>(300));
    let mut result = stream.zeros(values.len())?;
    let graph = cx.stream()?.capture(|stream| {
        let mut temporary = stream.upload(&values.clone())?;
        step.queue(stream, &mut temporary, 1)?;
        stream.copy(&mut result, &temporary)
    })?;
    drop(step);
    cx.device().trim();
    for _ in 0..3 {
        let junk = cx.random::<u32>(values.len());
        let squatters = (0..4).map(|_| stream.upload(&junk)).collect::<Result<Vec<_>>>()?;
        stream.fill(&mut result, 0)?;
        stream.replay(&graph)?;
        expect_same(&stream.download(&result)?, &Step::model(&values, [1]))?;
        squatters.iter().try_for_each(|squatter| expect_same(&stream.download(squatter)?, &junk))?;
    }
    Ok(())
}

fn a_graph_keeps_its_pinned_memory_busy(cx: &Context) -> Verdict {
    let stream = cx.stream()?;
    let (source, mut pinned) = (stream.upload(&[5u32; 8])?, cx.device().pinned(8)?);
    let graph = stream.capture(|stream| stream.copy(&mut pinned, &source))?;
    pinned.as_slice().fails_with(ErrorKind::Busy)?.mentions(&["graph"])?;
    let hold = Hold::new(&stream)?;
    stream.replay(&graph)?;
    drop(graph);
    pinned.as_slice().fails_with(ErrorKind::Busy)?;
    hold.release();
    stream.synchronize()?;
    expect_same(pinned.as_slice()?, &[5; 8])
}

fn a_dropped_graph_finishes_its_launches(cx: &Context) -> Verdict {
    let (stream, step, start) = (cx.stream()?, Step::load(cx.device())?, cx.random(20));
    let mut values = stream.upload(&start)?;
    let graph = stream.capture(|stream| step.queue(stream, &mut values, 1))?;
    let hold = Hold::new(&stream)?;
    stream.replay(&graph)?;
    stream.replay(&graph)?;
    drop((graph, step));
    cx.pause();
    hold.release();
    expect_same(&stream.download(&values)?, &Step::model(&start, [1, 1]))
}
