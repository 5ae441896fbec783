//! A machine that runs free, within a process and across two.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use symgpu_hal::extend::HostWords;
use symgpu_hal::raw::{Exported, Sharing, WordOp};
use symgpu_hal::{ErrorKind, Launch, Result};
use symgpu_mock::{Checks, Finding, Mock, MockBackend};
use symgpu_team::{Team, TeamId};

use crate::multicast::{BYTES, Member, load_sum, store_own};
use crate::support::*;

fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "{what} never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn work_goes_on_with_no_further_call_and_sees_the_hosts_stores() -> Result<()> {
    let stream = first_stream(&Mock::new().platform()?)?;
    let words = HostWords::new(stream.device(), 3)?;
    launch(&stream, "await", &[&words, &1u64])?;
    word_op(&stream, WordOp::WaitEqual(words.address(1), 1))?;
    word_op(&stream, WordOp::Write(words.address(2), 1))?;
    for index in 0..2 {
        std::thread::sleep(Duration::from_millis(20));
        assert_eq!(words.load(2), 0);
        words.store(index, 1);
    }
    eventually("the write", || words.load(2) == 1);
    stream.synchronize()
}

#[test]
fn a_kernels_deadline_is_on_the_real_clock() -> Result<()> {
    let (stream, start) = (first_stream(&Mock::new().platform()?)?, Instant::now());
    let (flag, timed_out) = (stream.zeros::<u64>(1)?, stream.zeros::<u32>(1)?);
    launch(&stream, "await_within", &[&flag, &30_000_000u64, &timed_out])?;
    assert_eq!(stream.download(&timed_out)?, [1]);
    assert!(start.elapsed() >= Duration::from_millis(30));
    Ok(())
}

#[test]
fn a_memory_error_loses_the_device_and_says_why() -> Result<()> {
    let stream = first_stream(&Mock::new().platform()?)?;
    launch(&stream, "store_at", &[&stream.zeros::<u8>(4)?.labelled("small"), &4u64])?;
    let error = stream.synchronize().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DeviceLost);
    assert_mentions(error, &["out of bounds", "`small`"]);
    Ok(())
}

#[test]
fn races_between_streams_are_found_on_request() -> Result<()> {
    let platform = Mock::new().checks(Checks::all()).platform()?;
    let (one, other, mock) =
        (first_stream(&platform)?, first_stream(&platform)?, MockBackend::of(&platform).unwrap());
    let mut value = platform.device(0)?.alloc::<u32>(1)?;
    one.fill(&mut value, 1).and(other.fill(&mut value, 2))?;
    one.synchronize().and(other.synchronize())?;
    assert!(matches!(mock.findings()[..], [Finding::Race(_)]));
    Ok(())
}

#[test]
fn no_thread_or_descriptor_outlives_the_platform() -> Result<()> {
    if !is_child() {
        assert!(
            child("free::no_thread_or_descriptor_outlives_the_platform").output().unwrap().status.success()
        );
        return Ok(());
    }
    let counts =
        || ["task", "fd"].map(|kind| std::fs::read_dir(format!("/proc/self/{kind}")).unwrap().count());
    let (before, platform) = (counts(), Mock::new().devices(2).platform()?);
    Team::threads(&platform, 2, |team| team.zeros::<u8>(100).map(drop))?;
    platform.settle(Duration::from_secs(60))?;
    assert_eq!(MockBackend::of(&platform).unwrap().live_resources(), [""; 0]);
    assert_ne!(counts(), before);
    drop(platform);
    eventually("the end of the threads", || counts() == before);
    Ok(())
}

/// The parent is rank 0. The child gets the group's descriptor as its standard input.
#[test]
fn two_processes_share_atomics_signals_and_multicast() -> Result<()> {
    let platform = Mock::new().devices(2).platform()?;
    let backend = platform.backend();
    let (team, group, mut process);
    // SAFETY: the group is live, and the child imports what the parent exported.
    unsafe {
        if is_child() {
            (team, process) = (Team::from_env(&platform)?, None);
            let descriptor = std::io::stdin().as_fd().try_clone_to_owned().ok();
            group = backend.import_multicast(
                1,
                &Exported { bytes: team.all_gather_bytes(&[])?.remove(0), descriptor },
            )?;
        } else {
            group = backend.create_multicast(0, 2, BYTES, Sharing::Machine)?;
            let (id, exported) = (TeamId::new()?, backend.export_multicast(group)?);
            let mut command = child("free::two_processes_share_atomics_signals_and_multicast");
            process =
                Some(command.envs(id.environment(1, 2)).stdin(exported.descriptor.unwrap()).spawn().unwrap());
            team = symgpu_team::TeamOptions::new()
                .timeout(Duration::from_secs(60))
                .join(&platform, &id, 0, 2)?;
            team.all_gather_bytes(&exported.bytes)?;
        }
        backend.add_multicast_device(group, team.rank())?;
    }
    let uuids = team.all_gather(team.device().info().uuid.0)?;
    assert_eq!(uuids, [platform.device(0)?.info().uuid.0, platform.device(1)?.info().uuid.0]);

    let (rank, stream, counter) = (team.rank(), team.device().stream()?, team.zeros::<u64>(1)?);
    let shared = team.peer_address(counter.slice(..)?, 0)?;
    launch_grid(&stream, "count", Launch::new(4, 64), &[&shared, &200u32])?;
    launch(&stream, "await", &[&shared, &(2 * 4 * 64 * 200u64)])?;
    stream.synchronize()?;

    let member = Member::bind(&platform, group, rank, Sharing::Machine)?;
    store_own(&platform, rank, member.own, [1.0, 10.0][rank])?;
    team.host_barrier()?;
    assert_eq!(load_sum(&platform, rank, member.all)?, 11.0);
    team.host_barrier()?;
    assert!(process.as_mut().is_none_or(|process| process.wait().unwrap().success()));
    Ok(())
}
