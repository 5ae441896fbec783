//! The vendors' network engines, between threads that present themselves as machines.

use std::time::Duration;

use symgpu_hal::{ErrorKind, Platform, Result};
use symgpu_kernels::{Communicator, Reduce};
use symgpu_team::{Engine, Team, TeamOptions};

use crate::child::on_each;
use crate::rig::{self, CUDA_13, HIP_6_3};

const RANKS: usize = 3;

/// Runs `body` with the team that spans machines, and one that does not. Nothing may be misused or left open.
fn on_machines(body: impl Fn(Team, &Team) -> Result<()> + Sync) {
    let library = rig::library_path();
    let settings =
        ["SYMGPU_NCCL_LIBRARY", "SYMGPU_RCCL_LIBRARY"].map(|name| (name, library.to_str().unwrap()));
    on_each(&[CUDA_13, HIP_6_3], &settings, |driver| {
        let platform = Platform::new(driver.load().unwrap());
        let rank = |carrier: Team| {
            // None is on device 0, which a thread has without asking.
            let options =
                TeamOptions::new().devices([1 + carrier.rank()]).machine(carrier.rank().to_string());
            let gather = |bytes: &[u8]| Ok(carrier.all_gather_bytes(bytes)?.concat());
            body(
                options.engine(Engine::Vendor).join_with(&platform, carrier.rank(), RANKS, gather)?,
                &carrier,
            )
        };
        Team::threads(&platform, RANKS, rank).unwrap();
        platform.settle(Duration::from_secs(20)).unwrap();
        assert_eq!(rig::complaints(1 + RANKS), [""; 0]);
        let calls = rig::report().calls;
        assert_eq!(calls["ncclCommAbort"], calls["ncclCommInitRankConfig"]);
    });
}

#[test]
fn hosts_and_streams_reach_other_machines() {
    on_machines(|team, _| {
        assert!(team.engine().unwrap().ends_with("CCL 2.28.9"));
        assert_eq!(team.all_gather(team.rank())?, [0, 1, 2]);
        let (stream, communicator) = (team.device().stream()?, Communicator::new(&team)?);
        let mut values = stream.upload(&[1 + team.rank() as u32; 100])?;
        communicator.all_reduce_in_place(&stream, &mut values, Reduce::Sum)?;
        communicator.barrier(&stream)?;
        assert_eq!(stream.download(&values)?, [6; 100]);
        Ok(())
    });
}

#[test]
fn a_machine_that_stays_away_is_a_timeout() {
    on_machines(|team, carrier| {
        let (stream, communicator) = (team.device().stream()?, Communicator::new(&team)?);
        carrier.host_barrier()?;
        if team.rank() == 0 {
            team.set_timeout(Duration::from_millis(50));
            let sent =
                communicator.send(&stream, &stream.upload(&[1u8])?, 1).and_then(|()| stream.synchronize());
            assert_eq!(sent.unwrap_err().kind(), ErrorKind::Timeout);
        }
        carrier.host_barrier()
    });
}
