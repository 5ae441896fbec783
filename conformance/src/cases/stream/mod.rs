//! The cases of `docs/contract/stream.md`.

mod words;

use super::kernel::probes::Step;
use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    let own = vec![
        on_device!(1, copies_and_fills_run_in_order),
        on_device!(1, kernels_run_in_order_with_copies),
        on_device!(1, a_long_queue_loses_nothing),
        on_device!(2, no_kind_of_copy_or_fill_overtakes_a_hold),
        on_device!(2, no_kernel_overtakes_a_hold),
        on_device!(3, work_starts_with_no_further_call),
        on_device!(4, a_held_stream_holds_up_no_other),
        on_device!(4, ranks_that_start_together_hold_up_no_other),
        on_device!(4, a_full_stream_holds_up_no_other),
        on_device!(4, priorities_order_nothing),
        on_device!(2, a_full_stream_keeps_its_timeout).expects_timeouts(),
        on_device!(5, synchronize_waits_for_all_work),
        on_device!(5, a_wait_times_out_and_can_be_repeated).expects_timeouts(),
        on_device!(6, a_dropped_stream_finishes_its_work),
        on_device!(6, streams_are_made_and_dropped_again_and_again),
    ];
    [own, words::cases()].concat()
}

fn copies_and_fills_run_in_order(cx: &Context) -> Verdict {
    let (stream, len) = (cx.stream()?, cx.scale(1000, 1 << 20));
    let values = cx.random::<u32>(len);
    let (mut a, mut b) = (stream.upload(&values)?, stream.alloc(len)?);
    let (mut p, mut q) = (cx.device().pinned(len)?, cx.device().pinned(len)?);
    // Each piece reads what the one before wrote, and is followed by one that wipes its source.
    for _ in 0..10 {
        stream.copy(&mut b, &a)?;
        stream.fill(&mut a, 1)?;
        stream.copy(&mut p, &b)?;
        stream.fill(&mut b, 2)?;
        stream.copy(&mut q, &p)?;
        stream.copy(&mut p, &b)?;
        stream.copy(&mut a, &q)?;
        stream.copy(&mut q, &b)?;
    }
    expect_same(&stream.download(&a)?, &values)
}

fn kernels_run_in_order_with_copies(cx: &Context) -> Verdict {
    let (stream, step, start) = (cx.stream()?, Step::load(cx.device())?, cx.random(cx.scale(300, 1 << 20)));
    let (mut a, mut b) = (stream.upload(&start)?, stream.alloc(start.len())?);
    for round in 0..10 {
        step.queue(&stream, &mut a, 2 * round)?;
        step.queue(&stream, &mut a, 2 * round + 1)?;
        stream.copy(&mut b, &a)?;
        std::mem::swap(&mut a, &mut b);
    }
    expect_same(&stream.download(&a)?, &Step::model(&start, 0..20))
}

fn a_long_queue_loses_nothing(cx: &Context) -> Verdict {
    let (stream, values) = (cx.stream()?, cx.random::<u32>(3000));
    let mut buffer = stream.zeros(values.len())?;
    for (index, &value) in values.iter().enumerate() {
        stream.fill(&mut buffer.slice_mut(index..=index)?, value)?;
    }
    expect_same(&stream.download(&buffer)?, &values)
}

/// Queues `work` behind a hold, and meanwhile changes its input from another stream. Work that ran early has
/// read the old input or been overwritten.
fn runs_behind_a_hold<S: AsViewMut<u32>, D: AsViewMut<u32>>(
    cx: &Context,
    (mut from, mut to): (S, D),
    work: impl FnOnce(&Stream, &mut D, &S) -> Result<()>,
    model: impl FnOnce(&[u32]) -> Vec<u32>,
) -> Verdict {
    let (held, other, values) = (cx.stream()?, cx.stream()?, cx.random::<u32>(from.view().len()));
    let hold = Hold::new(&held)?;
    work(&held, &mut to, &from)?;
    cx.pause();
    other.write(&mut from, &values)?;
    other.write(&mut to, &values.iter().map(|value| !value).collect::<Vec<_>>())?;
    other.synchronize()?;
    hold.release();
    expect_same(&held.download(&to)?, &model(&values))
}

fn no_kind_of_copy_or_fill_overtakes_a_hold(cx: &Context) -> Verdict {
    let (device, pinned, same) =
        (|| cx.device().alloc::<u32>(64), || cx.device().pinned::<u32>(64), <[u32]>::to_vec);
    runs_behind_a_hold(cx, (device()?, device()?), |stream, to, from| stream.copy(to, from), same)?;
    runs_behind_a_hold(cx, (pinned()?, device()?), |stream, to, from| stream.copy(to, from), same)?;
    runs_behind_a_hold(cx, (device()?, pinned()?), |stream, to, from| stream.copy(to, from), same)?;
    runs_behind_a_hold(cx, (pinned()?, pinned()?), |stream, to, from| stream.copy(to, from), same)?;
    runs_behind_a_hold(cx, (device()?, device()?), |stream, to, _| stream.fill(to, 7), |_| vec![7; 64])
}

fn no_kernel_overtakes_a_hold(cx: &Context) -> Verdict {
    let (step, buffers) = (Step::load(cx.device())?, (cx.device().alloc(64)?, cx.device().alloc(64)?));
    let model = |values: &[u32]| Step::model(&values.iter().map(|value| !value).collect::<Vec<_>>(), [4]);
    runs_behind_a_hold(cx, buffers, |stream, to, _| step.queue(stream, to, 4), model)
}

fn work_starts_with_no_further_call(cx: &Context) -> Verdict {
    let stream = cx.stream()?;
    let _filled = stream.zeros::<u32>(100)?;
    Ok(Marker::new(&stream)?.wait()?)
}

/// The second stream must get its work done while the first is held.
fn overtakes(cx: &Context, held: &Stream, free: &Stream) -> Verdict {
    let _hold = Hold::new(held)?;
    let (_behind, values) = (held.zeros::<u32>(100)?, cx.random::<u32>(100));
    expect_same(&free.download(&free.upload(&values)?)?, &values)
}

fn a_held_stream_holds_up_no_other(cx: &Context) -> Verdict {
    let count = cx.device().info().hardware_queues.min(4);
    if count < 2 {
        return skip("the device has one hardware queue");
    }
    let streams = (0..count).map(|_| cx.stream()).collect::<Result<Vec<_>>>()?;
    let _holds = streams[2..].iter().map(Hold::new).collect::<Result<Vec<_>>>()?;
    overtakes(cx, &streams[0], &streams[1])?;
    overtakes(cx, &streams[1], &streams[0])
}

/// A driver may choose a stream's hardware queue when it gets work, and two threads' choices can collide.
fn ranks_that_start_together_hold_up_no_other(cx: &Context) -> Verdict {
    let ranks = cx.device().info().hardware_queues.min(6) as usize;
    let rank = |team: Team| -> Verdict {
        for _ in 0..cx.scale(1, 100) {
            let (stream, mut buffer) = (cx.stream()?, cx.device().alloc::<u32>(64)?);
            team.host_barrier()?;
            stream.fill(&mut buffer, 1)?;
            let mut hold = Some(Hold::new(&stream)?);
            stream.fill(&mut buffer, 2)?;
            let end = Marker::new(&stream)?;
            for turn in 0..ranks {
                team.host_barrier()?;
                if let Some(hold) = hold.take_if(|_| turn == team.rank()) {
                    hold.release();
                    end.wait()?;
                }
            }
        }
        Ok(())
    };
    let options = cx.team_options().devices([cx.device().ordinal()]);
    options.threads(cx.platform(), ranks, |team| Ok(rank(team)))?.into_iter().collect()
}

/// Past a driver's limit, the call that queues on a held stream blocks.
fn a_full_stream_holds_up_no_other(cx: &Context) -> Verdict {
    if cx.device().info().hardware_queues < 2 {
        return skip("the device has one hardware queue");
    }
    let (full, free, values) = (cx.stream()?, cx.stream()?, cx.random::<u32>(100));
    let (mut filled, mut buffer) = (free.zeros::<u32>(1)?, free.upload(&values)?);
    free.synchronize()?;
    let (hold, count) = (Hold::new(&full)?, cx.scale(1200, 5000));
    let filler = Task::spawn(cx.platform(), move || {
        (1..=count).try_for_each(|value| full.fill(&mut filled, value))?;
        expect_same(&full.download(&filled)?, &[count])
    })?;
    for &value in &values[..5] {
        cx.pause();
        free.fill(&mut buffer, value)?;
        expect_same(&free.download(&buffer)?, &[value; 100])?;
    }
    hold.release();
    filler.join()
}

fn priorities_order_nothing(cx: &Context) -> Verdict {
    let options = StreamOptions::new().timeout(TIMEOUT).priority(Priority::High);
    let (normal, high) = (cx.stream()?, cx.device().stream_with(options)?);
    overtakes(cx, &high, &normal)?;
    overtakes(cx, &normal, &high)
}

fn synchronize_waits_for_all_work(cx: &Context) -> Verdict {
    let (stream, platform) = (cx.stream()?, cx.platform().clone());
    stream.synchronize()?;
    let hold = Hold::new(&stream)?;
    let end = Marker::new(&stream)?;
    let releaser = Task::spawn(cx.platform(), move || {
        platform.sleep(Duration::from_millis(20));
        hold.release();
        Ok(())
    })?;
    stream.synchronize()?;
    assert!(end.is_passed(), "the stream had not finished");
    releaser.join()
}

fn a_wait_times_out_and_can_be_repeated(cx: &Context) -> Verdict {
    let stream = cx.device().stream_with(StreamOptions::new().timeout(Duration::from_millis(20)))?;
    let (values, mut host) = (cx.random::<u32>(100), [0; 100]);
    let hold = Hold::new(&stream)?;
    let buffer = stream.upload(&values)?;
    stream.synchronize().fails_with(ErrorKind::Timeout)?.mentions(&["Stream::synchronize", "20ms"])?;
    stream.read(&mut host, &buffer).fails_with(ErrorKind::Timeout)?;
    hold.release();
    stream.record()?.synchronize_within(TIMEOUT)?;
    // The read that timed out has run by now, and must have left the slice alone.
    expect_same(&host, &[0; 100])?;
    expect_same(&cx.stream()?.download(&buffer)?, &values)
}

fn a_dropped_stream_finishes_its_work(cx: &Context) -> Verdict {
    let (stream, values) = (cx.stream()?, cx.random::<u32>(100));
    let hold = Hold::new(&stream)?;
    let (buffer, done) = (stream.upload(&values)?, stream.record()?);
    drop(stream);
    cx.pause();
    hold.release();
    done.synchronize()?;
    expect_same(&cx.stream()?.download(&buffer)?, &values)
}

fn streams_are_made_and_dropped_again_and_again(cx: &Context) -> Verdict {
    let values = cx.random::<u32>(200);
    let (mut buffer, mut last) = (cx.device().alloc(values.len())?, cx.stream()?.record()?);
    for (index, &value) in values.iter().enumerate() {
        let stream = cx.stream()?;
        stream.wait(&last)?;
        stream.fill(&mut buffer.slice_mut(index..)?, value)?;
        last = stream.record()?;
    }
    last.synchronize()?;
    expect_same(&cx.stream()?.download(&buffer)?, &values)
}

fn a_full_stream_keeps_its_timeout(cx: &Context) -> Verdict {
    if cx.platform().backend().inspector().is_some() {
        return skip("a simulator's queues have no end");
    }
    let stream = cx.device().stream_with(StreamOptions::new().timeout(Duration::from_millis(500)))?;
    let (mut word, mut queued) = (stream.zeros::<u32>(1)?, 0);
    let hold = Hold::new(&stream)?;
    let outcome = (1..2000).try_for_each(|value| stream.fill(&mut word, value).map(|()| queued = value));
    outcome.fails_with(ErrorKind::Timeout)?.mentions(&["500ms", "full stream"])?;
    hold.release();
    assert!(queued >= 511, "only {queued} pieces were queued");
    cx.pause();
    expect_same(&stream.download(&word)?, &[queued])
}
