//! Attempts to break the safe API by dropping, forgetting and panicking.

use std::any::Any;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::author::*;
use crate::cases::kernel::probes::Step;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(8, buffers_outlive_their_device),
        on_device!(8, drops_in_every_order_spare_queued_work),
        on_device!(8, a_panic_spares_queued_work),
        on_device!(8, forgetting_spares_queued_work).unchecked(),
        on_device!(8, forgetting_unlocks_no_pinned_memory).unchecked(),
    ]
}

fn buffers_outlive_their_device(cx: &Context) -> Verdict {
    let (open, values) = (|| cx.platform().device(cx.ordinal_of(0)), cx.random::<u32>(1000));
    let (buffer, pinned, uploaded) = {
        let device = open()?;
        let stream = cx.stream_on(&device)?;
        (stream.upload(&values)?, device.pinned_from(&values)?, stream.record()?)
    };
    uploaded.synchronize()?;
    cx.pause();
    expect_same(pinned.as_slice()?, &values)?;
    expect_same(&cx.stream_on(&open()?)?.download(&buffer)?, &values)
}

type Parts = Vec<Box<dyn Any>>;

/// Queues work on a held stream, gives all that it uses to `lose`, takes the memory that seems free, and checks
/// the work's result.
fn survives(cx: &Context, step: &Step, lose: impl FnOnce(Parts)) -> Verdict {
    let (stream, other, values) = (cx.stream()?, cx.stream()?, cx.random::<u32>(16));
    let (pinned, mut middle) = (cx.device().pinned_from(&values)?, cx.device().alloc(values.len())?);
    let mut result = cx.device().alloc(values.len())?;
    let graph = stream.capture(|stream| step.queue(stream, &mut middle, 9))?;
    let hold = Hold::new(&stream)?;
    stream.copy(&mut middle, &pinned)?;
    stream.replay(&graph)?;
    stream.copy(&mut result, &middle)?;
    let done = stream.record()?;
    let reader = cx.stream()?;
    reader.wait(&done)?;

    lose(vec![Box::new(stream), Box::new(pinned), Box::new(middle), Box::new(graph), Box::new(done)]);
    let squatters = [other.upload(&[0u32; 16])?, other.upload(&[0u32; 16])?];
    other.synchronize()?;
    hold.release();
    expect_same(&reader.download(&result)?, &Step::model(&values, [9]))?;
    squatters.iter().try_for_each(|squatter| expect_same(&other.download(squatter)?, &[0; 16]))
}

fn drops_in_every_order_spare_queued_work(cx: &Context) -> Verdict {
    let step = Step::load(cx.device())?;
    (0..120).try_for_each(|order: usize| {
        let drop_in_order = |mut parts: Parts| {
            let mut digits = order;
            for left in (1..=parts.len()).rev() {
                parts.remove(digits % left);
                digits /= left;
            }
        };
        survives(cx, &step, drop_in_order).map_err(|stop| stop.within(format!("order {order}")))?;
        Ok(cx.platform().settle(TIMEOUT)?)
    })
}

fn a_panic_spares_queued_work(cx: &Context) -> Verdict {
    survives(cx, &Step::load(cx.device())?, |parts| {
        let unwound = catch_unwind(AssertUnwindSafe(move || {
            let _parts = parts;
            resume_unwind(Box::new("on purpose"))
        }));
        assert!(unwound.is_err());
    })
}

fn forgetting_spares_queued_work(cx: &Context) -> Verdict {
    let step = Step::load(cx.device())?;
    (0..5).try_for_each(|index| survives(cx, &step, |mut parts| mem::forget(parts.remove(index))))
}

fn forgetting_unlocks_no_pinned_memory(cx: &Context) -> Verdict {
    let stream = cx.stream()?;
    let (source, mut queued, mut captured) =
        (stream.upload(&[5u32; 8])?, cx.device().pinned(8)?, cx.device().pinned(8)?);
    mem::forget(stream.capture(|stream| stream.copy(&mut captured, &source))?);
    let hold = Hold::new(&stream)?;
    stream.copy(&mut queued, &source)?;
    mem::forget((stream.record()?, source));
    queued.as_mut_slice().fails_with(ErrorKind::Busy)?;
    hold.release();
    stream.synchronize()?;
    captured.as_slice().fails_with(ErrorKind::Busy)?;
    expect_same(queued.as_slice()?, &[5; 8])
}
