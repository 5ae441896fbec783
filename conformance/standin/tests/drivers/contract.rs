//! Parts of the raw contract that only a driver's own calls can show, and that the stand-in can tell.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use symgpu_hal::raw::{Backend, Direction, Pattern, Priority, RawStream, Sharing, WordOp};
use symgpu_hal::{ErrorKind, Platform, Result};
use symgpu_kernels::{Communicator, Reduce};
use symgpu_team::TeamOptions;

use crate::child::on_each;
use crate::rig::{self, CUDA_13, Driver, HIP_6_3, HIP_7_2, function};

/// Calls a function of the stand-in whose parameters all fit a register.
unsafe fn call(name: &str, [a, b, c, d, e]: [u64; 5]) -> i32 {
    // SAFETY: the caller passes what the function takes, and C ignores the rest.
    unsafe { function::<unsafe extern "C" fn(u64, u64, u64, u64, u64) -> i32>(name)(a, b, c, d, e) }
}

/// The same, for a function that writes its result through the parameter at `out`.
unsafe fn ask(name: &str, mut arguments: [u64; 5], out: usize) -> u64 {
    let mut result = 0u64;
    arguments[out] = (&raw mut result) as u64;
    // SAFETY: as for `call`.
    assert_eq!(unsafe { call(name, arguments) }, 0, "{name}");
    result
}

fn named(driver: Driver, cuda: &'static str, hip: &'static str) -> &'static str {
    if matches!(driver, Driver::Cuda(_)) { cuda } else { hip }
}

unsafe fn finish(backend: &dyn Backend, stream: RawStream) {
    let (event, start) = (backend.create_event(stream.device, false).unwrap(), Instant::now());
    // SAFETY: the caller's stream is live.
    unsafe {
        backend.record_event(event, stream).unwrap();
        while !backend.query_event(event).unwrap() {
            assert!(start.elapsed() < Duration::from_secs(20), "the stream never finishes");
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

#[test]
fn the_stand_in_notices_broken_preconditions() {
    on_each(&[CUDA_13], &[], |driver| {
        let backend = driver.load().unwrap();
        let stream = backend.create_stream(1, Priority::Normal).unwrap();
        let segment = backend.create_segment(0, 4 << 20, Sharing::Process).unwrap();
        let group = backend.create_multicast(0, 2, 4 << 20, Sharing::Process).unwrap();
        // SAFETY: every call is refused, or is given live objects.
        let refusals = unsafe {
            let on_device_0 = backend.map_segment(segment, 4 << 20, 0).unwrap();
            backend.add_multicast_device(group, 0).unwrap();
            assert_eq!(rig::report().misuses, [""; 0]);
            assert_eq!(call("cuMemAlloc_v2", [0, 256, 0, 0, 0]), 201);
            [
                backend.create_segment(0, 4096, Sharing::Process).map(drop),
                backend.create_multicast(0, 2, 2 << 20, Sharing::Process).map(drop),
                backend.bind_multicast(group, segment, 4 << 20),
                backend.fill(stream, on_device_0, Pattern::U8(0), 1),
                backend.export_segment(segment).map(drop),
            ]
        };
        assert!(refusals.iter().all(Result::is_err), "{refusals:?}");
        let (misuses, texts) = (
            rig::report().misuses,
            ["no context", "granularity", "granularity", "added", "no access", "not requested"],
        );
        assert_eq!(misuses.len(), texts.len(), "{misuses:?}");
        assert!(misuses.iter().zip(texts).all(|(misuse, text)| misuse.contains(text)), "{misuses:?}");
    });
}

/// Runs `body` with no context current, and then with that of a device which it does not use.
fn keeps_the_context(driver: Driver, mut body: impl FnMut()) {
    // SAFETY: the calls only read and set this thread's state.
    unsafe {
        let other = if driver == CUDA_13 { ask("cuDevicePrimaryCtxRetain", [0, 5, 0, 0, 0], 0) } else { 5 };
        for context in [0, other] {
            assert_eq!(call(named(driver, "cuCtxSetCurrent", "hipSetDevice"), [context, 0, 0, 0, 0]), 0);
            body();
            assert_eq!(ask(named(driver, "cuCtxGetCurrent", "hipGetDevice"), [0; 5], 0), context);
            assert!(driver == CUDA_13 || call("hipGetLastError", [0; 5]) == 0);
        }
    }
}

#[test]
fn a_thread_keeps_its_context_and_its_last_error() {
    on_each(&[CUDA_13, HIP_6_3], &[], |driver| {
        let backend = driver.load().unwrap();
        keeps_the_context(driver, || {
            backend.create_stream(3, Priority::High).unwrap();
            assert_eq!(backend.allocate(2, 1 << 60).unwrap_err().kind(), ErrorKind::OutOfMemory);
        });
    });
}

#[test]
fn a_thread_keeps_its_context_while_it_uses_and_drops_what_another_made() {
    let work = |platform: &Platform| -> Result<()> {
        let options = TeamOptions::new().devices([3]);
        let mut made = options.threads(platform, 1, |team| {
            let stream = team.device().stream()?;
            Ok((stream.upload(&[7u32; 4])?, stream, team))
        })?;
        let (buffer, stream, team) = made.remove(0);
        let (communicator, mut pinned) = (Communicator::new(&team)?, team.device().pinned(4)?);
        let mut sum = team.zeros::<u32>(4)?;
        let graph =
            stream.capture(|stream| communicator.all_reduce(stream, &mut sum, &buffer, Reduce::Sum))?;
        stream.replay(&graph)?;
        stream.copy(&mut pinned, &sum)?;
        stream.synchronize()?;
        drop((team, communicator, stream, graph));
        assert_eq!(pinned.as_slice()?, [7; 4]);
        Ok(())
    };
    on_each(&[CUDA_13, HIP_6_3], &[], |driver| {
        let platform = Platform::new(driver.load().unwrap());
        keeps_the_context(driver, || work(&platform).unwrap());
        assert_eq!(rig::complaints(1), [""; 0]);
    });
}

#[test]
fn another_librarys_global_capture_is_left_whole_and_keeps_what_it_is_given() {
    on_each(&[CUDA_13, HIP_7_2], &[], |driver| {
        let (backend, owner) = (driver.load().unwrap(), Arc::new(()));
        let [theirs, ours] = [(); 2].map(|()| backend.create_stream(0, Priority::Normal).unwrap());
        // SAFETY: all objects are live.
        unsafe {
            if driver == CUDA_13 {
                call("cuCtxSetCurrent", [ask("cuDevicePrimaryCtxRetain", [0; 5], 0), 0, 0, 0, 0]);
            }
            let begin = named(driver, "cuStreamBeginCapture_v2", "hipStreamBeginCapture");
            assert_eq!(call(begin, [theirs.id, 0, 0, 0, 0]), 0);
            backend.free(0, backend.allocate(0, 256).unwrap()).unwrap();
            finish(&*backend, ours);
            backend.attach_to_capture(theirs, Box::new(owner.clone())).unwrap();
            let graph =
                ask(named(driver, "cuStreamEndCapture", "hipStreamEndCapture"), [theirs.id, 0, 0, 0, 0], 1);
            assert_eq!(Arc::strong_count(&owner), 2);
            call(named(driver, "cuGraphDestroy", "hipGraphDestroy"), [graph, 0, 0, 0, 0]);
        }
        assert_eq!(Arc::strong_count(&owner), 1);
        assert_eq!(rig::report().misuses, [""; 0]);
    });
}

#[test]
fn a_copy_between_pinned_ranges_keeps_its_place_in_the_stream_and_does_not_block() {
    on_each(&[CUDA_13, HIP_6_3], &[], |driver| {
        let backend = driver.load().unwrap();
        let (stream, pinned) =
            (backend.create_stream(0, Priority::Normal).unwrap(), backend.allocate_pinned(0, 24).unwrap());
        // SAFETY: the three words are live, and the gate opens.
        unsafe {
            let [gate, from, to] = pinned.host.cast::<[AtomicU64; 3]>().as_ref();
            gate.store(0, SeqCst);
            backend.word_ops(stream, &[WordOp::WaitEqual(pinned.address, 1)]).unwrap();
            backend.copy(stream, pinned.address + 16, pinned.address + 8, 8, Direction::HostToHost).unwrap();
            from.store(42, SeqCst);
            gate.store(1, SeqCst);
            finish(&*backend, stream);
            assert_eq!(to.load(SeqCst), 42);
        }
    });
}
