//! Faults on demand.

use std::time::Duration;

use symgpu_hal::{ErrorKind, Result};
use symgpu_kernels::{Communicator, Reduce};
use symgpu_mock::{Call, Fault, Mock, MockBackend};
use symgpu_team::Team;

use crate::support::*;

fn inject(team: &Team, fault: Fault) -> Result<()> {
    if team.rank() == 0 {
        MockBackend::of(team.platform()).unwrap().inject(fault)?;
    }
    team.host_barrier()
}

#[test]
fn the_kth_call_of_one_rank_fails() -> Result<()> {
    let launches = |team: Team| {
        let stream = team.device().stream()?;
        Ok([(); 4].map(|()| launch(&stream, "dawdle", &[&0u64]).err().map(|error| error.kind())))
    };
    let (fault, failed) = (Fault::fail(Call::Launch).on_rank(1).nth(3), Some(ErrorKind::Driver));
    let run = Mock::new().ranks(2).inject(fault.clone()).record(launches)?;
    assert_eq!(run.faults_fired(), 1);
    assert_eq!(run.into_result()?, [[None; 4], [None, None, failed, None]]);
    assert_eq!(Mock::new().ranks(2).inject(fault.onwards()).run(launches)?[1], [None, None, failed, failed]);
    Ok(())
}

#[test]
fn memory_runs_out() -> Result<()> {
    let big = |team: &Team| team.device().alloc::<u8>(256 << 20).err().map(|error| error.kind());
    assert_eq!(
        Mock::new().memory(128 << 20).run(move |team| Ok(big(&team)))?,
        [Some(ErrorKind::OutOfMemory)]
    );
    let kinds = Mock::new()
        .ranks(2)
        .run(move |team| inject(&team, Fault::out_of_memory().on_rank(1)).map(|()| big(&team)))?;
    assert_eq!(kinds, [None, Some(ErrorKind::OutOfMemory)]);
    Ok(())
}

#[test]
fn a_killed_rank_is_missed_by_the_others() -> Result<()> {
    let mock = Mock::new().ranks(3).inject(Fault::kill(1).at(Call::Api("Team::host_barrier")).nth(2));
    let errors = mock.run(|team| team.host_barrier().map(|()| team.host_barrier().unwrap_err()))?;
    let seen = Vec::from_iter(errors.iter().map(|error| (error.kind(), error.rank())));
    assert_eq!(seen, [(ErrorKind::PeerLost, Some(1)); 2]);
    Ok(())
}

#[test]
fn a_collective_that_waits_for_a_killed_rank_fails() -> Result<()> {
    let mock = Mock::new().ranks(3).inject(Fault::kill(1).at(Call::Api("Stream::zeros")));
    let errors = mock.run(|team| {
        let (stream, communicator) = (team.device().stream()?, Communicator::new(&team)?);
        team.platform().sleep(Duration::from_millis(if team.rank() == 1 { 50 } else { 0 }));
        let mut values = stream.zeros::<f32>(8)?;
        communicator.all_reduce_in_place(&stream, &mut values, Reduce::Sum)?;
        Ok(stream.synchronize().unwrap_err().rank())
    })?;
    assert_eq!(errors, [Some(1); 2]);
    Ok(())
}

#[test]
fn a_killed_ranks_waiting_kernel_goes_with_it() -> Result<()> {
    let survivors = Mock::new().inject(Fault::kill(0).at(Call::Api("Stream::synchronize"))).run(|team| {
        let stream = team.device().stream()?;
        launch(&stream, "await", &[&stream.zeros::<u64>(1)?, &1u64])?;
        stream.synchronize()
    })?;
    assert!(survivors.is_empty());
    Ok(())
}

#[test]
fn a_delayed_rank_holds_up_the_others() -> Result<()> {
    let late = Fault::delay(1, Duration::from_secs(60)).at(Call::Api("Team::host_barrier"));
    let times = Mock::new()
        .ranks(2)
        .inject(late)
        .run(|team| team.host_barrier().map(|()| team.platform().now().as_secs()))?;
    assert_eq!(times, [60, 60]);
    Ok(())
}

#[test]
fn a_lost_device_stays_lost_and_spares_the_others() -> Result<()> {
    let kinds = Mock::new().ranks(2).run(|team| {
        let stream = team.device().stream()?;
        let mut values = stream.zeros::<u32>(4)?;
        team.host_barrier()?;
        inject(&team, Fault::lose_device(1).at(Call::Fill).on_rank(1))?;
        let results = [stream.fill(&mut values, 1), stream.synchronize()];
        Ok(results.map(|result| result.err().map(|error| error.kind())))
    })?;
    assert_eq!(kinds, [[None; 2], [Some(ErrorKind::DeviceLost); 2]]);
    Ok(())
}

#[test]
fn peer_access_can_be_taken_away() -> Result<()> {
    let mock = Mock::new().ranks(2).peer_access(false);
    let has = |transport| {
        move |team: symgpu_team::Team| {
            assert_eq!(team.transport(), transport);
            Ok(())
        }
    };
    mock.clone().run(has(symgpu_team::NodeTransport::Host))?;
    mock.shared_device().run(has(symgpu_team::NodeTransport::Peer)).map(drop)
}

#[test]
fn limits_show_in_the_description() -> Result<()> {
    let mock = Mock::new().multiprocessors(3).hardware_queues(2).shared_memory(1024).memory(1 << 30);
    let info = mock.multicast(false).concurrent_processes(false).platform()?.device(0)?.info().clone();
    assert_eq!((info.multiprocessors, info.hardware_queues, info.max_shared_memory_per_block), (3, 2, 1024));
    assert_eq!((info.total_memory, info.multicast, info.concurrent_processes), (1 << 30, false, false));
    Ok(())
}

#[test]
fn faults_that_cannot_strike_are_refused() {
    for fault in [Fault::fail(Call::Copy).nth(0), Fault::fail(Call::AnyApi), Fault::lose_device(1)] {
        assert_eq!(Mock::new().inject(fault).run(|_| Ok(())).unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
}

#[test]
fn a_fault_that_never_strikes_fails_the_test() -> Result<()> {
    for fault in [Fault::kill(2), Fault::kill(0).at(Call::Api("Team::host_barier"))] {
        let (mock, program) = (Mock::new().ranks(2).inject(fault), |team: Team| team.host_barrier());
        assert_mentions(mock.run(program).unwrap_err(), &["no injected fault struck"]);
        assert_mentions(mock.explore(2, program).unwrap_err(), &["no injected fault struck"]);
        assert_eq!(mock.record(program)?.into_result()?, [(); 2]);
    }
    Ok(())
}
