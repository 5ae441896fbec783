//! Which kernels a call launches, and with how many blocks. Results alone cannot show that a fast path was taken.

use std::sync::Arc;

use parking_lot::Mutex;
use symgpu_hal::raw::{Backend, Layer, Layered, Ordinal, RawArguments, RawKernel, RawModule, RawStream};
use symgpu_hal::{Launch, Platform, Result, Stream, bf16};
use symgpu_kernels::{Algorithm, Communicator, CommunicatorOptions, DeviceCode, Multicasting, Reduce};
use symgpu_mock::{Checks, Mock, OperationKind, Run};
use symgpu_team::{Team, TeamOptions};

const SMALL: usize = 8;

type Calls = fn(&Communicator, &Stream) -> Result<()>;

fn run_calls(team: &Team, options: &CommunicatorOptions, calls: Calls) -> Result<()> {
    let stream = team.device().stream()?;
    calls(&Communicator::with_options(team, options.clone())?, &stream)?;
    stream.synchronize()
}

/// The kernels that rank 0 ran after it had made its communicator.
fn kernels_of(run: Run<Vec<()>>) -> Result<Vec<String>> {
    let kernels = run.log().iter().filter(|operation| {
        operation.kind == OperationKind::Kernel
            && operation.rank == Some(0)
            && operation.call != "Communicator::new"
    });
    let names = kernels.map(|operation| operation.name.clone()).collect();
    run.into_result().map(|_| names)
}

fn launches(mock: Mock, options: CommunicatorOptions, calls: Calls) -> Result<Vec<String>> {
    kernels_of(mock.record(move |team: Team| run_calls(&team, &options, calls))?)
}

/// Notes the blocks of each launch, and can make the switch add wrongly.
struct Probe {
    inner: Platform,
    blocks: Arc<Mutex<Vec<u32>>>,
    breaks_switch: bool,
}

// SAFETY: every call reaches the mock, and the PTX keeps its kernels and their parameters.
unsafe impl Layer for Probe {
    fn inner(&self) -> &dyn Backend {
        self.inner.backend()
    }

    unsafe fn load_module(&self, device: Ordinal, image: &[u8]) -> Result<RawModule> {
        let broken = String::from_utf8_lossy(image).replace("add.acc::f32.v4.bf16x2", "max.v4.bf16x2");
        // SAFETY: the caller's promise.
        unsafe {
            self.inner().load_module(device, if self.breaks_switch { broken.as_bytes() } else { image })
        }
    }

    unsafe fn launch(
        &self,
        stream: RawStream,
        kernel: RawKernel,
        launch: &Launch,
        arguments: RawArguments<'_>,
    ) -> Result<()> {
        self.blocks.lock().push(launch.grid.iter().product());
        // SAFETY: the caller's promise.
        unsafe { self.inner().launch(stream, kernel, launch, arguments) }
    }
}

/// Runs the calls on GPUs as large as an H100. Returns rank 0's kernels, and the blocks of all ranks' launches.
fn probe(
    ranks: usize,
    algorithm: Algorithm,
    breaks_switch: bool,
    calls: Calls,
) -> Result<(Vec<String>, Vec<u32>)> {
    let all_blocks = Arc::new(Mutex::new(Vec::new()));
    let (blocks, options) = (all_blocks.clone(), CommunicatorOptions::new().algorithm(algorithm));
    let mock = Mock::new().ranks(ranks).multiprocessors(132).checks(Checks::none());
    let kernels = kernels_of(mock.record_platform(move |platform| {
        let probe = Probe { inner: platform.clone(), blocks, breaks_switch };
        Team::threads(&Platform::new(Arc::new(Layered(probe))), ranks, |team| {
            run_calls(&team, &options, calls)
        })
    })?)?;
    Ok((kernels, all_blocks.lock().clone()))
}

#[test]
fn small_calls_are_one_launch_and_the_common_ones_are_fast() -> Result<()> {
    let names = launches(Mock::new().ranks(2), CommunicatorOptions::new(), |comm, stream| {
        comm.all_reduce_in_place(stream, &mut stream.zeros::<f32>(SMALL)?, Reduce::Mean)?;
        comm.reduce_scatter_in_place(stream, &mut stream.zeros::<bf16>(SMALL)?, Reduce::Sum)?;
        comm.all_to_all_in_place(stream, &mut stream.zeros::<u64>(SMALL)?)?;
        comm.all_reduce_in_place(stream, &mut stream.zeros::<f32>(1)?, Reduce::Sum)?;
        comm.broadcast_in_place(stream, &mut stream.zeros::<u8>(3)?, 1)
    })?;
    assert_eq!(names, ["ll_fast_sum_f32", "ll_fast_scatter_bf16", "ll_fast_copy", "ll_reduce", "ll_copy"]);
    Ok(())
}

#[test]
fn a_call_on_ordinary_buffers_is_one_launch_even_past_the_scratch_memory() -> Result<()> {
    const LEN: usize = 40 << 10;
    let options = CommunicatorOptions::new().scratch_bytes(64 << 10).algorithm(Algorithm::TwoShot);
    let names = launches(Mock::new().ranks(2).checks(Checks::none()), options, |comm, stream| {
        let (mut floats, peer) = (stream.zeros::<f32>(LEN)?, 1 - comm.rank());
        comm.all_reduce_in_place(stream, &mut comm.team().zeros::<f32>(LEN)?, Reduce::Sum)?;
        comm.using(Algorithm::Auto)?.all_reduce_in_place(stream, &mut floats, Reduce::Sum)?;
        comm.all_reduce_in_place(stream, &mut floats, Reduce::Sum)?;
        comm.reduce_scatter_in_place(stream, &mut floats, Reduce::Mean)?;
        comm.reduce_in_place(stream, &mut floats, Reduce::Max, 0)?;
        comm.all_gather_in_place(stream, &mut floats)?;
        comm.all_to_all_in_place(stream, &mut floats)?;
        comm.broadcast_in_place(stream, &mut floats, 1)?;
        comm.send_receive(stream, &mut stream.alloc(LEN)?, peer, &floats, peer)
    })?;
    let sums =
        ["direct_sum_f32", "ll_two_shot_sum_2", "pipeline_sum_f32", "pipeline_sum_f32", "pipeline_reduce"];
    assert_eq!(names, [&sums[..], &["pipeline_copy"; 3], &["transfer"]].concat());
    Ok(())
}

#[test]
fn a_gpu_of_its_own_keeps_most_of_its_multiprocessors_for_other_work() -> Result<()> {
    const LEN: usize = 1 << 19;
    let sums: Calls = |comm, stream| {
        comm.all_reduce_in_place(stream, &mut stream.zeros::<f32>(LEN)?, Reduce::Sum)?;
        comm.all_reduce_in_place(stream, &mut comm.team().alloc_multicast::<f32>(LEN)?, Reduce::Sum)
    };
    assert_eq!(probe(2, Algorithm::TwoShot, false, sums)?.1, [64; 4]);
    assert_eq!(probe(2, Algorithm::Multicast, false, sums)?.1.last_chunk(), Some(&[8; 4]));

    let (_, mut blocks) = probe(2, Algorithm::Auto, false, |comm, stream| {
        for mut buffer in [stream.zeros::<f32>(LEN)?.slice_mut(..)?, comm.team().zeros(LEN)?.slice_mut(..)?] {
            if comm.rank() == 0 {
                comm.receive(stream, &mut buffer, 1)
            } else {
                comm.send(stream, &buffer, 0)
            }?;
        }
        Ok(())
    })?;
    blocks.sort_unstable();
    assert_eq!(blocks, [1, 8, 32, 32], "a receive into symmetric and into ordinary memory, and their sends");
    Ok(())
}

#[test]
fn auto_takes_the_switch_only_for_hardware_buffers_and_unless_deterministic() -> Result<()> {
    let sums = |mock: Mock, deterministic| {
        let options = CommunicatorOptions::new().max_blocks(1).deterministic(deterministic);
        launches(mock.ranks(3), options, |comm, stream| {
            comm.all_reduce_in_place(stream, &mut comm.team().alloc_multicast::<f32>(1024)?, Reduce::Sum)?;
            comm.all_reduce_in_place(stream, &mut stream.zeros::<f32>(1024)?, Reduce::Sum)
        })
        .map(|names| names.iter().map(|name| name.starts_with("multimem")).collect::<Vec<_>>())
    };
    assert_eq!(sums(Mock::new(), false)?, [true, false]);
    assert_eq!(sums(Mock::new(), true)?, [false; 2]);
    assert_eq!(sums(Mock::new().multicast(false), false)?, [false; 2]);
    Ok(())
}

#[test]
fn a_switch_that_adds_wrongly_is_not_used() -> Result<()> {
    let sum: Calls = |comm, stream| {
        let mut buffer = stream.upload(&[bf16::ONE; SMALL])?;
        comm.all_reduce_in_place(stream, &mut buffer, Reduce::Sum)?;
        assert_eq!(stream.download(&buffer)?, [bf16::from_f32(3.0); SMALL]);
        Ok(())
    };
    assert_eq!(probe(3, Algorithm::Multicast, false, sum)?.0, ["multimem_pipeline_sum_bf16"]);
    assert_eq!(probe(3, Algorithm::Multicast, true, sum)?.0, ["pipeline_sum_bf16"]);
    Ok(())
}

#[test]
fn without_spinning_a_call_is_launched_in_two_parts() -> Result<()> {
    let mock = Mock::new().ranks(2).team_options(TeamOptions::new().stream_waits(true));
    let names = launches(mock, CommunicatorOptions::new(), |comm, stream| {
        comm.all_reduce_in_place(stream, &mut stream.zeros::<f32>(SMALL)?, Reduce::Sum)
    })?;
    assert_eq!(names, ["ll_reduce"; 2]);
    Ok(())
}

#[test]
fn the_committed_ptx_stays_small() {
    let bytes: usize = DeviceCode::all().map(|code| code.ptx().len()).sum();
    assert!((1..2_400_000).contains(&bytes), "{bytes} bytes");
}
