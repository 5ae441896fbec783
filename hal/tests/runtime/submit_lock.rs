use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use symgpu_hal::extend::{HostWords, Usage};
use symgpu_hal::raw::WordOp;
use symgpu_hal::{Device, Result, Stream};
use symgpu_mock::{Checks, Mock};
use symgpu_team::Team;

fn device() -> Result<Device> {
    Mock::new().devices(1).checks(Checks::none()).platform()?.device(0)
}

/// A device, and the two ranks that share it.
fn shared_device() -> Result<(Device, Vec<Team>)> {
    let device = device()?;
    let ranks = Team::threads(device.platform(), 2, Ok)?;
    Ok((device, ranks))
}

fn call(stream: &Stream, body: impl FnOnce()) {
    let enqueue = |_: &_, _| {
        body();
        Ok(())
    };
    stream.submit("a call", &Usage::new(), enqueue).expect("the call should succeed");
}

/// Calls on `stream` from another thread, and stays in that call until `meanwhile` returns.
fn while_blocked(stream: &Stream, meanwhile: impl FnOnce()) {
    let ((enter, entered), (release, released)) = (mpsc::channel(), mpsc::channel());
    thread::scope(|scope| {
        scope.spawn(move || {
            call(stream, || {
                enter.send(()).expect("the test should listen");
                released.recv_timeout(Duration::from_secs(20)).expect("the other thread should get on");
            });
        });
        entered.recv().expect("the call should begin");
        meanwhile();
        release.send(()).expect("the call should still be blocked");
    });
}

#[test]
fn threads_queue_on_a_shared_gpu_one_at_a_time() -> Result<()> {
    let ((device, _ranks), inside) = (shared_device()?, AtomicUsize::new(0));
    let streams = [device.stream()?, device.stream()?, device.stream()?];
    let alone = || {
        assert_eq!(inside.fetch_add(1, Ordering::SeqCst), 0);
        thread::sleep(Duration::from_micros(200));
        inside.fetch_sub(1, Ordering::SeqCst);
    };
    thread::scope(|scope| {
        for stream in &streams {
            scope.spawn(|| (0..20).for_each(|_| call(stream, alone)));
        }
    });
    Ok(())
}

#[test]
fn a_blocked_call_is_overtaken() -> Result<()> {
    let (device, _ranks) = shared_device()?;
    let (blocked, other) = (device.stream()?, device.stream()?);
    let mut has_run = false;
    while_blocked(&blocked, || call(&other, || has_run = true));
    assert!(has_run);
    Ok(())
}

#[test]
fn a_stream_with_a_long_backlog_takes_no_lock() -> Result<()> {
    let (device, _ranks) = shared_device()?;
    let ([held, blocked, third], word) =
        ([device.stream()?, device.stream()?, device.stream()?], HostWords::new(&device, 1)?);
    let mut usage = Usage::new();
    word.add_to(usage.may_wait());
    // SAFETY: the usage keeps the word, which is set below.
    held.submit("hold", &usage, |backend, raw| unsafe {
        backend.word_ops(raw, &[WordOp::WaitEqual(word.address(0), 1)])
    })?;
    (0..600).for_each(|_| call(&held, || ()));

    // Had the held stream taken the lock over and given it back, the third would get in beside the blocked one.
    let (is_blocked, overlapped) = (AtomicUsize::new(1), AtomicUsize::new(0));
    thread::scope(|scope| {
        while_blocked(&blocked, || {
            call(&held, || ());
            scope.spawn(|| {
                call(&third, || overlapped.store(is_blocked.load(Ordering::SeqCst), Ordering::SeqCst))
            });
            thread::sleep(Duration::from_millis(5));
            is_blocked.store(0, Ordering::SeqCst);
        });
    });
    word.store(0, 1);
    assert_eq!(overlapped.into_inner(), 0);
    held.synchronize()
}
