//! Living with cudarc, and leaving the process. These need a GPU: `cargo test -p symgpu-cuda -- --ignored`.

use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUgraphInstantiate_flags;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
use cudarc::driver::{CudaContext, CudaStream};
use symgpu_cuda::Cuda;
use symgpu_cuda::interop::{CudarcDevice, CudarcStream};
use symgpu_hal::{Device, ErrorKind, Platform, Stream, Uncached};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const LEN: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(20);

/// A capture in the global mode restricts every thread, and memory figures are the device's.
static ONE_AT_A_TIME: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

fn open() -> Outcome<(Device, Arc<CudaContext>)> {
    Ok((Platform::new(Cuda::load()?).device(0)?, CudaContext::new(0)?))
}

/// Holds a stream for long enough that work which does not wait for it runs first.
fn delay(stream: &Stream) -> symgpu_hal::Result<()> {
    stream.callback(|_| std::thread::sleep(Duration::from_millis(20)))
}

/// Each kind of stream that cudarc has. candle uses the last.
fn cudarc_streams(context: &Arc<CudaContext>) -> Outcome<[Arc<CudaStream>; 3]> {
    Ok([context.new_stream()?, context.default_stream(), context.per_thread_stream()])
}

fn counting() -> Vec<u32> {
    (0..LEN as u32).collect()
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn slices_are_read_and_written_in_the_order_of_their_stream() -> Outcome {
    let (_alone, (device, context)) = (ONE_AT_A_TIME.lock(), open()?);
    let stream = device.stream()?;
    for theirs in cudarc_streams(&context)? {
        let (from, mut to) = (theirs.clone_htod(&counting())?, theirs.alloc_zeros::<u32>(LEN)?);
        delay(&stream)?;
        stream
            .with_slice(&from, |from| stream.with_slice_mut(&mut to, |mut to| stream.copy(&mut to, &from)))?;
        drop(from);
        let _reuses_the_source = theirs.alloc_zeros::<u32>(LEN)?;
        assert!(theirs.clone_dtoh(&to)? == counting());
    }
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn our_memory_is_lent_in_the_order_of_our_stream() -> Outcome {
    let (_alone, (device, context)) = (ONE_AT_A_TIME.lock(), open()?);
    let stream = device.stream()?;
    for theirs in cudarc_streams(&context)? {
        let (mut from, mut to) = (stream.zeros(LEN)?, stream.zeros::<u32>(LEN)?);
        delay(&stream)?;
        stream.write(&mut from, &counting())?;
        stream.lend(&from, &theirs, |from| {
            stream.lend_mut(&mut to, &theirs, |mut to| theirs.memcpy_dtod(&from, &mut to))
        })???;
        stream.fill(&mut from, 0)?;
        assert!(stream.download(&to)? == counting());
    }
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn an_adopted_slice_keeps_its_values_and_is_freed() -> Outcome {
    let (_alone, (device, context)) = (ONE_AT_A_TIME.lock(), open()?);
    let (stream, theirs) = (device.stream()?, context.new_stream()?);
    let buffer = stream.adopt_slice(theirs.clone_htod(&counting())?)?;
    assert!(stream.download(&buffer)? == counting());
    // Together they are larger than the device's memory.
    for _ in 0..12 {
        drop(stream.adopt_slice(theirs.alloc_zeros::<u8>(device.info().total_memory as usize / 10)?)?);
        device.platform().settle(PATIENCE)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_graph_of_cudarc_s_keeps_our_buffers_and_refuses_its_slices() -> Outcome {
    let (_alone, (device, context)) = (ONE_AT_A_TIME.lock(), open()?);
    let theirs = context.new_stream()?;
    let (stream, slice) = (device.adopt_stream(&theirs)?, theirs.clone_htod(&[5u32])?);
    let mut result = stream.zeros::<u32>(LEN)?;
    theirs.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    stream.copy(&mut result, &stream.upload(&counting())?)?;
    assert_eq!(stream.with_slice(&slice, |_| Ok(())).unwrap_err().kind(), ErrorKind::InvalidState);
    let refused = stream.adopt_slice(slice).unwrap_err();
    let graph = theirs.end_capture(CUgraphInstantiate_flags(0))?.ok_or("no graph")?;
    assert_eq!(theirs.clone_dtoh(&*refused.slice)?, [5]);
    drop(stream.upload(&vec![0u32; LEN])?);
    graph.launch()?;
    assert!(stream.download(&result)? == counting());
    drop((graph, result));
    let is_released = || Ok((device.memory_usage().in_use == 0).then_some(()));
    Ok(device.platform().wait_for(&"the graph's buffers to be released", PATIENCE, is_released)?)
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_per_thread_stream_is_not_adopted() -> Outcome {
    let (_alone, (device, context)) = (ONE_AT_A_TIME.lock(), open()?);
    assert_eq!(
        device.adopt_stream(&context.per_thread_stream()).unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );
    let stream = device.adopt_stream(&context.default_stream())?;
    assert!(stream.download(&stream.upload(&counting())?)? == counting());
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_process_exits_whatever_is_alive_or_queued() -> Outcome {
    const NAME: &str = "a_process_exits_whatever_is_alive_or_queued";
    const STATUS: i32 = 42;
    let _alone = ONE_AT_A_TIME.lock();
    let Ok(mode) = std::env::var("SYMGPU_TEST_EXIT") else {
        for mode in ["freeing", "blocked"] {
            let mut command = Command::new(std::env::current_exe()?);
            let (mut child, start) =
                (command.args([NAME, "--ignored"]).env("SYMGPU_TEST_EXIT", mode).spawn()?, Instant::now());
            while child.try_wait()?.is_none() && start.elapsed() < PATIENCE {
                std::thread::sleep(Duration::from_millis(10));
            }
            child.kill()?;
            assert_eq!(child.wait()?.code(), Some(STATUS), "{mode}");
        }
        return Ok(());
    };
    let (stream, _from_the_driver) = (open()?.0.stream()?, Uncached::enter());
    if mode == "blocked" {
        stream.callback(|_| std::thread::sleep(10 * PATIENCE))?;
    }
    let buffers = (0..200).map(|_| stream.zeros::<u32>(LEN)).collect::<Result<Vec<_>, _>>()?;
    let _alive = (stream.capture(|stream| stream.upload(&[1u8]).map(drop))?, stream.record()?);
    drop(buffers);
    std::thread::sleep(Duration::from_millis(3));
    std::process::exit(STATUS)
}
