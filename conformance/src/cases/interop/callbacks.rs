//! Host code in a stream.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(5, a_callback_runs_between_its_neighbours),
        on_device!(5, callbacks_run_in_order_whatever_is_dropped),
        on_device!(6, a_panicking_callback_fails_one_wait),
        on_device!(6, a_callback_cannot_be_captured),
    ]
}

fn a_callback_runs_between_its_neighbours(cx: &Context) -> Verdict {
    let (stream, side) = (cx.stream()?, cx.stream()?);
    let (shared, mut result) = (Arc::new(Mutex::new(stream.zeros::<u32>(100)?)), stream.alloc(100)?);
    let (hold, seen) = (Hold::new(&stream)?, Arc::new(Mutex::new(None)));
    stream.fill(&mut *shared.lock(), 1)?;
    let (buffer, report, platform) = (shared.clone(), seen.clone(), cx.platform().clone());
    stream.callback(move |outcome| {
        let work = || {
            let values = side.download(&*buffer.lock())?;
            platform.sleep(Duration::from_millis(5));
            side.fill(&mut *buffer.lock(), 2)?;
            side.synchronize().map(|()| values)
        };
        let values = outcome.and_then(|()| work());
        *report.lock() = Some(values);
    })?;
    stream.copy(&mut result, &*shared.lock())?;
    cx.pause();
    assert!(seen.lock().is_none(), "the callback ran before the work ahead of it");
    hold.release();
    expect_same(&stream.download(&result)?, &[2; 100])?;
    let seen = seen.lock().take().expect("the callback should have run");
    expect_same(&seen?, &[1; 100])
}

fn callbacks_run_in_order_whatever_is_dropped(cx: &Context) -> Verdict {
    let (streams, count) = ([cx.stream()?, cx.stream()?], cx.scale(50, 3000));
    let log = Arc::new(Mutex::new([Vec::new(), Vec::new()]));
    for (index, (lane, stream)) in
        (0..count).flat_map(|index| streams.iter().enumerate().map(move |it| (index, it)))
    {
        let log = log.clone();
        stream.callback(move |outcome| log.lock()[lane].push(outcome.map(|()| index)))?;
    }
    drop(streams);
    cx.platform().settle(TIMEOUT)?;
    let in_order: Vec<_> = (0..count).map(Ok).collect();
    assert_eq!(*log.lock(), [in_order.clone(), in_order]);
    Ok(())
}

fn a_panicking_callback_fails_one_wait(cx: &Context) -> Verdict {
    let (stream, outcomes) = (cx.stream()?, Arc::new(Mutex::new(Vec::new())));
    let note = || {
        let outcomes = outcomes.clone();
        move |outcome: Result<()>| outcomes.lock().push(outcome.is_ok())
    };
    let hold = Hold::new(&stream)?;
    stream.callback(|_| std::panic::resume_unwind(Box::new("on purpose")))?;
    stream.callback(note())?;
    hold.release();
    stream.synchronize().fails_with(ErrorKind::InvalidState)?.mentions(&["callback", "panicked"])?;
    stream.callback(note())?;
    stream.synchronize()?;
    assert_eq!(*outcomes.lock(), [false, true]);
    Ok(())
}

fn a_callback_cannot_be_captured(cx: &Context) -> Verdict {
    let stream = cx.stream()?;
    let (mut buffer, mut refused) = (stream.zeros::<u32>(10)?, Ok(()));
    let graph = stream.capture(|stream| {
        refused = stream.callback(|_| ());
        stream.fill(&mut buffer, 5)
    })?;
    refused.fails_with(ErrorKind::InvalidState)?;
    stream.replay(&graph)?;
    expect_same(&stream.download(&buffer)?, &[5; 10])
}
