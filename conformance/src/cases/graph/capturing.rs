//! What a capture records, allows and refuses.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::author::*;
use crate::cases::kernel::probes::Step;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(1, captured_work_does_not_run),
        on_device!(1, earlier_work_is_not_captured),
        on_device!(1, an_empty_capture_makes_a_graph),
        on_device!(2, streams_fork_and_join_in_a_capture),
        on_device!(2, a_fork_that_never_joins_is_an_error),
        on_device!(3, a_capture_that_fails_leaves_its_streams_usable),
        on_device!(3, a_capture_that_panics_leaves_its_streams_usable),
        on_device!(4, what_cannot_be_captured_is_refused),
        on_device!(4, a_captured_event_is_useless_outside),
        on_device!(5, a_capture_restricts_nothing_else),
    ]
}

fn captured_work_does_not_run(cx: &Context) -> Verdict {
    let (stream, step, start) = (cx.stream()?, Step::load(cx.device())?, cx.random(60));
    let (mut values, source) = (stream.upload(&start)?, stream.zeros(20)?);
    let _graph = stream.capture(|stream| {
        assert!(stream.is_capturing());
        stream.fill(&mut values.slice_mut(..20)?, 1)?;
        stream.copy(&mut values.slice_mut(20..40)?, &source)?;
        step.queue(stream, &mut values.slice_mut(40..)?, 1)
    })?;
    cx.pause();
    assert!(!stream.is_capturing());
    expect_same(&stream.download(&values)?, &start)
}

fn earlier_work_is_not_captured(cx: &Context) -> Verdict {
    let (stream, step, start) = (cx.stream()?, Step::load(cx.device())?, cx.random(60));
    let mut values = stream.upload(&start)?;
    let hold = Hold::new(&stream)?;
    step.queue(&stream, &mut values, 1)?;
    let graph = stream.capture(|stream| step.queue(stream, &mut values, 2))?;
    hold.release();
    stream.replay(&graph)?;
    stream.replay(&graph)?;
    expect_same(&stream.download(&values)?, &Step::model(&start, [1, 2, 2]))
}

fn an_empty_capture_makes_a_graph(cx: &Context) -> Verdict {
    let stream = cx.stream()?;
    stream.replay(&stream.capture(|_| Ok(()))?)?;
    is_usable(cx, &stream)
}

fn is_usable(cx: &Context, stream: &Stream) -> Verdict {
    let values = cx.random::<u32>(10);
    let (source, mut copy) = (stream.upload(&values)?, stream.zeros(10)?);
    expect_same(&stream.download(&source)?, &values)?;
    stream.replay(&stream.capture(|stream| stream.copy(&mut copy, &source))?)?;
    expect_same(&stream.download(&copy)?, &values)
}

fn streams_fork_and_join_in_a_capture(cx: &Context) -> Verdict {
    let (main, side, step) = (cx.stream()?, cx.stream()?, Step::load(cx.device())?);
    let half = cx.scale(64, 1 << 20);
    let mut expected = cx.random(2 * half);
    let mut values = main.upload(&expected)?;
    let graph = main.capture(|main| {
        step.queue(main, &mut values, 1)?;
        side.wait(&main.record()?)?;
        assert!(side.is_capturing());
        step.queue(main, &mut values.slice_mut(..half)?, 2)?;
        (3..6).try_for_each(|addend| step.queue(&side, &mut values.slice_mut(half..)?, addend))?;
        main.wait(&side.record()?)?;
        step.queue(main, &mut values, 6)
    })?;
    for _ in 0..5 {
        main.replay(&graph)?;
        expected =
            [Step::model(&expected[..half], [1, 2, 6]), Step::model(&expected[half..], [1, 3, 4, 5, 6])]
                .concat();
    }
    expect_same(&main.download(&values)?, &expected)?;
    is_usable(cx, &side)
}

/// A capture on two streams that `end` cuts short must leave no trace.
fn leaves_no_trace(
    cx: &Context,
    end: impl FnOnce() -> Result<()>,
) -> Verdict<std::thread::Result<Result<Graph>>> {
    let (main, side) = (cx.stream()?, cx.stream()?);
    let mut values = main.upload(&[1u32; 8])?;
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        main.capture(|main| {
            main.fill(&mut values, 2)?;
            side.wait(&main.record()?)?;
            side.fill(&mut values, 3)?;
            end()
        })
    }));
    is_usable(cx, &side)?;
    is_usable(cx, &main)?;
    expect_same(&main.download(&values)?, &[1; 8])?;
    Ok(outcome)
}

fn a_fork_that_never_joins_is_an_error(cx: &Context) -> Verdict {
    leaves_no_trace(cx, || Ok(()))?.expect("nothing panics").fails_with(ErrorKind::InvalidState).map(drop)
}

fn a_capture_that_fails_leaves_its_streams_usable(cx: &Context) -> Verdict {
    let error = Error::invalid("on purpose");
    assert_eq!(leaves_no_trace(cx, || Err(error.clone()))?.expect("nothing panics").err(), Some(error));
    Ok(())
}

fn a_capture_that_panics_leaves_its_streams_usable(cx: &Context) -> Verdict {
    assert!(leaves_no_trace(cx, || resume_unwind(Box::new("on purpose")))?.is_err());
    Ok(())
}

fn what_cannot_be_captured_is_refused(cx: &Context) -> Verdict {
    let stream = cx.stream()?;
    let (mut values, outside, other) =
        (stream.zeros::<u32>(8)?, stream.record()?, stream.capture(|_| Ok(()))?);
    let mut refusals = Vec::new();
    let graph = stream.capture(|stream| {
        stream.fill(&mut values.slice_mut(..4)?, 1)?;
        refusals = vec![
            stream.synchronize(),
            stream.download(&values).map(drop),
            stream.record_timed().map(drop),
            stream.record()?.synchronize(),
            stream.wait(&outside),
            stream.replay(&other),
            stream.capture(|_| Ok(())).map(drop),
        ];
        stream.fill(&mut values.slice_mut(4..)?, 1)
    })?;
    for refusal in refusals {
        refusal.fails_with(ErrorKind::InvalidState)?.mentions(&["capture"])?;
    }
    stream.replay(&graph)?;
    expect_same(&stream.download(&values)?, &[1; 8])
}

fn a_captured_event_is_useless_outside(cx: &Context) -> Verdict {
    let (stream, other, mut escaped) = (cx.stream()?, cx.stream()?, None);
    let _graph = stream.capture(|stream| stream.record().map(|event| escaped = Some(event)))?;
    let event = escaped.expect("the body ran");
    event.is_reached().fails_with(ErrorKind::InvalidState)?;
    other.wait(&event).fails_with(ErrorKind::InvalidState)?;
    other.capture(|other| other.wait(&event)).fails_with(ErrorKind::InvalidState)?;
    is_usable(cx, &other)
}

fn a_capture_restricts_nothing_else(cx: &Context) -> Verdict {
    let (stream, other, values) = (cx.stream()?, cx.stream()?, cx.random::<u32>(5000));
    let mut buffer = stream.zeros::<u32>(8)?;
    let (earlier, mut meanwhile) = (stream.record()?, Ok(()));
    let elsewhere = move || {
        let _from_the_driver = Uncached::enter();
        expect_same(&other.download(&other.upload(&values)?)?, &values)
    };
    let graph = stream.capture(|stream| {
        earlier.synchronize()?;
        meanwhile =
            Task::spawn(cx.platform(), elsewhere.clone()).and_then(Task::join).and_then(|()| elsewhere());
        stream.fill(&mut buffer, 1)
    })?;
    meanwhile?;
    stream.replay(&graph)?;
    expect_same(&stream.download(&buffer)?, &[1; 8])
}
