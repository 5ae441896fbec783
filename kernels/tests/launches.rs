//! Which kernels a call launches. Results alone cannot show that a fast path was taken.

use symgpu_hal::{Result, Stream, bf16};
use symgpu_kernels::{Algorithm, Communicator, CommunicatorOptions, DeviceCode, Multicasting, Reduce};
use symgpu_mock::{Mock, OperationKind};
use symgpu_team::{Team, TeamOptions};

const SMALL: usize = 8;

/// The kernels that rank 0 runs for the communicator.
fn launches(
    mock: Mock,
    options: CommunicatorOptions,
    calls: fn(&Communicator, &Stream) -> Result<()>,
) -> Result<Vec<String>> {
    let run = mock.record(move |team: Team| {
        let stream = team.device().stream()?;
        calls(&Communicator::with_options(&team, options.clone())?, &stream)?;
        stream.synchronize()
    })?;
    let kernels = run
        .log()
        .iter()
        .filter(|operation| operation.kind == OperationKind::Kernel && operation.rank == Some(0));
    let names = kernels.map(|operation| operation.name.clone()).collect();
    run.into_result().map(|_| names)
}

#[test]
fn small_calls_are_one_launch_and_the_common_ones_are_quick() -> Result<()> {
    let names = launches(Mock::new().ranks(2), CommunicatorOptions::new(), |comm, stream| {
        comm.all_reduce_in_place(stream, &mut stream.zeros::<f32>(SMALL)?, Reduce::Mean)?;
        comm.reduce_scatter_in_place(stream, &mut stream.zeros::<bf16>(SMALL)?, Reduce::Sum)?;
        comm.all_to_all_in_place(stream, &mut stream.zeros::<u64>(SMALL)?)?;
        comm.all_reduce_in_place(stream, &mut stream.zeros::<f32>(1)?, Reduce::Sum)?;
        comm.broadcast_in_place(stream, &mut stream.zeros::<u8>(3)?, 1)
    })?;
    assert_eq!(names, ["quick_sum_f32", "quick_scatter_bf16", "quick_copy", "small_reduce", "small_copy"]);
    Ok(())
}

#[test]
fn only_ordinary_buffers_are_staged() -> Result<()> {
    let options = CommunicatorOptions::new().algorithm(Algorithm::TwoShot);
    let names = launches(Mock::new().ranks(2), options, |comm, stream| {
        comm.all_reduce_in_place(stream, &mut comm.team().zeros::<f32>(SMALL + 1)?, Reduce::Sum)?;
        comm.all_reduce_in_place(stream, &mut stream.zeros::<i32>(SMALL)?, Reduce::Sum)
    })?;
    assert_eq!(names, ["bulk_sum_f32", "bulk_copy", "bulk_reduce", "bulk_copy"]);
    Ok(())
}

#[test]
fn the_switch_is_chosen_for_hardware_buffers_unless_deterministic() -> Result<()> {
    let sum = |mock: Mock, deterministic| {
        let options = CommunicatorOptions::new().max_blocks(1).deterministic(deterministic);
        launches(mock.ranks(3), options, |comm, stream| {
            let mut buffer = comm.team().alloc_multicast::<f32>(1024)?;
            comm.all_reduce_in_place(stream, &mut buffer, Reduce::Sum)
        })
    };
    assert_eq!(sum(Mock::new(), false)?, ["multimem_sum_f32"]);
    assert_eq!(sum(Mock::new(), true)?, ["bulk_copy", "bulk_sum_f32"]);
    assert_eq!(sum(Mock::new().multicast(false), false)?, ["bulk_copy", "bulk_sum_f32"]);
    Ok(())
}

#[test]
fn without_spinning_a_call_is_launched_in_two_parts() -> Result<()> {
    let mock = Mock::new().ranks(2).team_options(TeamOptions::new().stream_waits(true));
    let names = launches(mock, CommunicatorOptions::new(), |comm, stream| {
        comm.all_reduce_in_place(stream, &mut stream.zeros::<f32>(SMALL)?, Reduce::Sum)
    })?;
    assert_eq!(names, ["small_reduce"; 2]);
    Ok(())
}

#[test]
fn the_committed_ptx_stays_under_two_megabytes() {
    let bytes: usize = DeviceCode::all().map(|code| code.ptx().len()).sum();
    assert!((1..2_000_000).contains(&bytes), "{bytes} bytes");
}
