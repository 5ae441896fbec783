//! Events and streams as futures.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Wake, Waker};

use pollster::block_on;

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(7, awaiting_shows_the_work_s_results),
        on_device!(7, each_future_wakes_its_latest_waker),
        on_device!(7, a_future_has_a_deadline).expects_timeouts(),
        // The forgotten future keeps its event for good, which a later case in the process would be blamed for.
        on_device!(8, dropping_or_forgetting_a_future_is_harmless).destructive(),
    ]
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Release);
    }
}

fn poll(future: &mut Reached, waker: &Waker) -> Poll<Result<()>> {
    Pin::new(future).poll(&mut std::task::Context::from_waker(waker))
}

fn awaiting_shows_the_work_s_results(cx: &Context) -> Verdict {
    let (stream, values) = (cx.stream()?, cx.random::<u32>(1000));
    let (mut first, mut second) = (cx.device().pinned(1000)?, cx.device().pinned(1000)?);
    let buffer = stream.upload(&values)?;
    block_on(async {
        stream.copy(&mut first, &buffer)?;
        let event = stream.record()?;
        stream.copy(&mut second, &buffer)?;
        event.await?;
        expect_same(first.as_slice()?, &values)?;
        (&stream).await?;
        expect_same(second.as_slice()?, &values)
    })
}

fn each_future_wakes_its_latest_waker(cx: &Context) -> Verdict {
    let streams = [cx.stream()?, cx.stream()?];
    let holds = [Hold::new(&streams[0])?, Hold::new(&streams[1])?];
    let mut futures = [Vec::new(), Vec::new()];
    for lane in [0, 1].repeat(cx.scale(10, 100)) {
        let (mut future, flag) = (streams[lane].into_future(), Arc::new(Flag::default()));
        assert!(
            poll(&mut future, Waker::noop()).is_pending()
                && poll(&mut future, &flag.clone().into()).is_pending()
        );
        futures[lane].push((future, flag));
    }
    // The later stream first, which a watcher that went in order would miss.
    for (hold, futures) in holds.into_iter().zip(futures).rev() {
        hold.release();
        for (future, flag) in futures {
            cx.platform()
                .wait_for(&"a waker", TIMEOUT, || Ok(flag.0.load(Ordering::Acquire).then_some(())))?;
            block_on(future)?;
        }
    }
    Ok(())
}

fn a_future_has_a_deadline(cx: &Context) -> Verdict {
    let stream = cx.device().stream_with(StreamOptions::new().timeout(Duration::from_millis(30)))?;
    let (hold, event) = (Hold::new(&stream)?, stream.record()?);
    block_on((&event).into_future()).fails_with(ErrorKind::Timeout)?;
    hold.release();
    event.synchronize_within(TIMEOUT)?;
    Ok(block_on(event.into_future())?)
}

fn dropping_or_forgetting_a_future_is_harmless(cx: &Context) -> Verdict {
    let (stream, values) = (cx.stream()?, cx.random::<u32>(1000));
    let hold = Hold::new(&stream)?;
    let buffer = stream.upload(&values)?;
    for end in [drop, std::mem::forget] {
        let mut future = stream.into_future();
        assert!(poll(&mut future, Waker::noop()).is_pending());
        end(future);
    }
    hold.release();
    block_on(stream.into_future())?;
    expect_same(&stream.download(&buffer)?, &values)
}
