//! Teams of two processes on each kind of machine, when a process sees all GPUs and when it sees only its own.

use std::ffi::OsStr;
use std::time::Duration;

use symgpu_hal::{LinkKind, Platform, Result};
use symgpu_kernels::{Compare, OneSided, SignalOp};
use symgpu_team::{NodeTransport, TeamId, TeamOptions};

use crate::child::{Child, serve};
use crate::rig::{self, CUDA_13, Driver, HIP_6_3};

const ADDS: u64 = 20;

/// The transport, the link, whether atomics are native, the reason, and the rank's device.
type Answer = (NodeTransport, LinkKind, bool, String, usize);

/// Both ranks add to one signal at once.
fn run_rank((driver, id, rank): (Driver, [u8; 16], usize)) -> Result<Answer> {
    let options = TeamOptions::new().timeout(Duration::from_secs(30));
    let team = options.join(&Platform::new(driver.load()?), &TeamId::from_bytes(id), rank, 2)?;
    let (stream, count) = (team.device().stream()?, team.zeros::<u64>(1)?);
    (0..ADDS).try_for_each(|_| team.signal(&stream, count.signal(0)?, SignalOp::Add(1), 0))?;
    team.wait_signal(&stream, count.signal(0)?, Compare::Equal, if rank == 0 { 2 * ADDS } else { 0 })?;
    stream.synchronize()?;
    team.host_barrier()?;
    assert_eq!(rig::report().misuses, [""; 0]);
    let reason = team.transport_reason().to_owned();
    Ok((team.transport(), team.link_kind(), team.has_native_atomics(), reason, team.device().ordinal()))
}

/// Each process gets `shared`, and its entry of `values` in the variable `own`.
fn form(driver: Driver, shared: &[(&str, &str)], own: &str, values: [&str; 2]) -> [Answer; 2] {
    serve(run_rank);
    let id = TeamId::new().unwrap().to_bytes();
    let children = [0, 1].map(|rank| {
        let settings = shared.iter().copied().chain([(own, values[rank])]);
        let settings: Vec<_> = settings.map(|(name, value)| (name, OsStr::new(value))).collect();
        Child::start(driver, &(driver, id, rank), &settings)
    });
    children.map(|child| child.answer::<Result<Answer>>().unwrap().unwrap())
}

#[test]
fn sub_communicators_take_the_devices_and_links_of_their_local_ranks() {
    for (driver, fast) in [(CUDA_13, LinkKind::NvLink), (HIP_6_3, LinkKind::Xgmi)] {
        for (local_ranks, expected) in [
            (["4", "5"], (NodeTransport::Peer, fast, true)),
            (["7", "5"], (NodeTransport::Peer, LinkKind::Pcie, false)),
            (["3", "4"], (NodeTransport::Host, LinkKind::Pcie, false)),
        ] {
            let answers =
                form(driver, &[("SYMGPU_TOPOLOGY", "mixed")], "OMPI_COMM_WORLD_LOCAL_RANK", local_ranks);
            for ((transport, link, atomics, _, device), local_rank) in answers.into_iter().zip(local_ranks) {
                assert_eq!(
                    ((transport, link, atomics), device.to_string()),
                    (expected, local_rank.to_owned())
                );
            }
        }
    }
}

#[test]
fn processes_that_see_only_their_own_gpu_get_what_the_machine_has() {
    let no_nvml = ("SYMGPU_NVML_LIBRARY", "/dev/null/missing.so");
    for (settings, expected, words) in [
        (&[("SYMGPU_TOPOLOGY", "nvswitch")][..], (NodeTransport::Peer, true), "passed its test"),
        (&[("SYMGPU_TOPOLOGY", "pcie")], (NodeTransport::Peer, false), "passed its test"),
        (&[("SYMGPU_TOPOLOGY", "pcie"), no_nvml], (NodeTransport::Peer, false), "passed its test"),
        (&[("SYMGPU_TOPOLOGY", "pcie-no-p2p")], (NodeTransport::Host, false), "has no peer access"),
        (&[("SYMGPU_TOPOLOGY", "pcie-no-p2p"), no_nvml], (NodeTransport::Host, false), "cannot map"),
        (&[("SYMGPU_STANDIN_ISOLATED", "1")], (NodeTransport::Host, false), "--gpus-per-task"),
    ] {
        for (transport, _, atomics, reason, _) in
            form(CUDA_13, settings, "SYMGPU_STANDIN_VISIBLE", ["2", "3"])
        {
            assert!(
                (transport, atomics) == expected && reason.contains(words),
                "{settings:?}: {atomics}, {reason}"
            );
        }
    }
}
