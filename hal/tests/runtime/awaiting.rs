use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc;
use std::time::Duration;

use symgpu_hal::{ErrorKind, Result, Stream, StreamOptions};
use symgpu_mock::Mock;
use tokio::runtime::Builder;

use crate::child;

/// Holds a stream until the result is dropped.
fn hold(stream: &Stream) -> Result<mpsc::Sender<()>> {
    let (sender, receiver) = mpsc::channel();
    stream.callback(move |_| while receiver.recv().is_ok() {})?;
    Ok(sender)
}

#[test]
fn a_thousand_futures_on_tokio_share_one_thread_and_are_not_polled_in_vain() -> Result<()> {
    const TASKS: usize = 1000;
    if child::task().is_none() {
        child::output("count threads", &[]);
        return Ok(());
    }
    let stream = Mock::new().devices(1).platform()?.device(0)?.stream()?;
    let runtime = Builder::new_multi_thread().worker_threads(2).enable_time().build().unwrap();
    let (held, polls) = (hold(&stream)?, Arc::new(AtomicUsize::new(0)));
    let before = child::threads();
    let tasks = (0..TASKS).map(|_| {
        let (mut future, polls) = (Box::pin(stream.into_future()), polls.clone());
        runtime.spawn(std::future::poll_fn(move |context| {
            let outcome = future.as_mut().poll(context);
            polls.fetch_add(1, SeqCst);
            outcome
        }))
    });
    let tasks: Vec<_> = tasks.collect();
    runtime.block_on(async {
        while polls.load(SeqCst) < TASKS {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        assert!(child::threads() <= before + 1, "{before} threads became {}", child::threads());
        assert!(tasks.iter().all(|task| !task.is_finished()));
        drop(held);
        for task in tasks {
            task.await.unwrap()?;
        }
        assert_eq!(polls.load(SeqCst), 2 * TASKS);
        Ok(())
    })
}

#[test]
fn a_cancelled_future_leaves_its_work_and_its_stream_alone() -> Result<()> {
    let stream = Mock::new().devices(1).platform()?.device(0)?.stream()?;
    let (held, buffer) = (hold(&stream)?, stream.upload(&[1u32, 2, 3])?);
    Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
        assert!(tokio::time::timeout(Duration::from_millis(5), &stream).await.is_err());
        drop(held);
        (&stream).await
    })?;
    assert_eq!(stream.download(&buffer)?, [1, 2, 3]);
    Ok(())
}

#[test]
fn a_plain_block_on_meets_a_short_deadline_behind_a_long_one() -> Result<()> {
    let device = Mock::new().devices(1).platform()?.device(0)?;
    let (patient, hasty) =
        (device.stream()?, device.stream_with(StreamOptions::new().timeout(Duration::from_millis(20)))?);
    let held = hold(&patient)?;
    hasty.wait(&patient.record()?)?;
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| pollster::block_on(patient.into_future()));
        assert_eq!(pollster::block_on(hasty.into_future()).unwrap_err().kind(), ErrorKind::Timeout);
        drop(held);
        waiting.join().unwrap()
    })
}

#[test]
fn tokio_and_callbacks_run_under_the_mock_s_runner() -> Result<()> {
    Mock::new().ranks(2).explore(10, |team| {
        let (stream, calls) = (team.device().stream()?, Arc::new(AtomicUsize::new(0)));
        let (mut pinned, counter) = (team.device().pinned::<u32>(2)?, calls.clone());
        stream.callback(move |_| _ = counter.fetch_add(1, SeqCst))?;
        stream.copy(&mut pinned, &stream.upload(&[4, 5])?)?;
        Builder::new_current_thread().build().unwrap().block_on(stream.into_future())?;
        assert_eq!((pinned.as_slice()?, calls.load(SeqCst)), (&[4, 5][..], 1));
        Ok(())
    })
}
