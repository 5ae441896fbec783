//! Waits that nothing ends, and the limits that cause them on real GPUs.

use std::time::Duration;

use symgpu_hal::raw::WordOp;
use symgpu_hal::{ErrorKind, Launch, Platform, Result};
use symgpu_kernels::OneSided;
use symgpu_mock::{Checks, Deadlock, DeadlockCause, Finding, Mock};
use symgpu_team::{Team, TeamOptions};

use crate::support::*;

fn deadlock(mock: Mock, program: impl Fn(&Platform) -> Result<()> + Send + Sync + 'static) -> Deadlock {
    match finding(mock, program) {
        Finding::Deadlock(deadlock) => deadlock,
        other => panic!("not a deadlock: {other}"),
    }
}

fn wait_in_vain(platform: &Platform) -> Result<()> {
    let stream = first_stream(platform)?;
    let flag = stream.zeros::<u64>(2)?.labelled("flag");
    launch(&stream, "await", &[&flag.slice(1..)?, &1u64])?;
    stream.synchronize()
}

#[test]
fn a_report_says_who_waits_for_what() {
    let found = deadlock(Mock::new(), wait_in_vain);
    assert_eq!(found.cause, DeadlockCause::Waits);
    assert_mentions(
        found,
        &[
            "Stream::synchronize",
            "(stream 0)",
            "kernel `await`",
            "PTX line",
            "bytes 8..16 of `flag` (now 0)",
            "deadlocks.rs",
        ],
    );
}

#[test]
fn ranks_that_wait_for_each_other_are_both_named() -> Result<()> {
    let report = Mock::new().ranks(3).find(1, |team| {
        let (stream, flags) = (team.device().stream()?, team.zeros::<u64>(1)?);
        if team.rank() < 2 {
            word_op(&stream, WordOp::WaitAtLeast(flags.slice(..)?.address(), 1))?;
            word_op(&stream, WordOp::Write(team.peer_address(flags.slice(..)?, 1 - team.rank())?, 1))?;
        }
        stream.synchronize()
    })?;
    let Finding::Deadlock(found) = &report.unwrap().findings[0] else { panic!("not a deadlock") };
    assert_eq!(found.finished_ranks, [2]);
    assert_mentions(
        found,
        &["rank 0, stream", "rank 1, stream", "(now 0) to reach 1", "rank 2 has returned"],
    );
    Ok(())
}

#[test]
fn a_poll_loop_of_the_host_is_a_wait_too() {
    let found = deadlock(Mock::new(), |platform| {
        let stream = first_stream(platform)?;
        let flag = stream.zeros::<u64>(1)?;
        launch(&stream, "await", &[&flag, &1u64])?;
        let event = stream.record()?;
        while !event.is_reached()? {}
        Ok(())
    });
    assert_mentions(found, &["Event::is_reached", "polls in a loop"]);
}

#[test]
fn a_kernel_left_waiting_at_the_end_is_reported() {
    let found = deadlock(Mock::new(), |platform| {
        let stream = first_stream(platform)?;
        launch(&stream, "await", &[&stream.zeros::<u64>(1)?, &1u64])
    });
    assert_mentions(found, &["kernel `await`"]);
}

#[test]
fn a_short_deadline_that_ends_the_run_is_explained() -> Result<()> {
    let mock = Mock::new().ranks(2).team_options(TeamOptions::new().timeout(Duration::from_millis(50)));
    let report = mock.find(1, |team| match team.rank() {
        0 => team.host_barrier(),
        _ => {
            team.platform().wait_for(&"a letter", Duration::from_secs(1), || Ok(team.check().err().map(drop)))
        }
    })?;
    assert_mentions(report.unwrap(), &["deadlock", "Team::host_barrier", "waits for a letter"]);
    Ok(())
}

#[test]
fn deadlines_expire_when_asked_to() {
    for mock in [Mock::new().expire_deadlines(true), Mock::new().checks(Checks::none())] {
        let waited = mock.run_platform(|platform| {
            let stream = first_stream(platform)?;
            let flag = stream.zeros::<u64>(1)?;
            stream.synchronize()?;
            launch(&stream, "await", &[&flag, &1u64])?;
            assert_eq!(stream.synchronize().unwrap_err().kind(), ErrorKind::Timeout);
            launch(&first_stream(platform)?, "set", &[&flag, &1u64])?;
            stream.synchronize().map(|()| platform.now())
        });
        assert_eq!(waited.unwrap().as_secs(), 600);
    }
}

#[test]
fn a_kernel_reaches_its_own_deadline() -> Result<()> {
    for (mock, seconds) in [(Mock::new(), 1u64), (Mock::new().expire_deadlines(true), 200)] {
        mock.explore_platform(2, move |platform| {
            let stream = first_stream(platform)?;
            let (flag, timed_out) = (stream.zeros::<u64>(1)?, stream.zeros::<u32>(1)?);
            launch(&stream, "await_within", &[&flag, &(seconds * 1_000_000_000), &timed_out])?;
            assert_eq!(stream.download(&timed_out)?, [1]);
            assert!((seconds..=2 * seconds).contains(&platform.now().as_secs()));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_bounded_poll_is_no_deadlock() -> Result<()> {
    Mock::new().explore_platform(2, |platform| {
        let stream = first_stream(platform)?;
        launch_grid(&stream, "poll_a_while", Launch::new(2, 64), &[&stream.zeros::<u64>(1)?, &30_000u32])?;
        stream.synchronize()
    })
}

fn meet(shape: Launch) -> impl Fn(&Platform) -> Result<()> {
    move |platform| {
        let stream = first_stream(platform)?;
        launch_grid(&stream, "meet", shape, &[&stream.zeros::<u64>(1)?, &u64::from(shape.grid[0])])?;
        stream.synchronize()
    }
}

#[test]
fn only_so_many_blocks_are_resident() -> Result<()> {
    let mock = Mock::new().multiprocessors(2).blocks_per_multiprocessor(3);
    for (fitting, threads, shared) in [(6, 32, 0), (4, 1024, 0), (2, 32, 200 << 10)] {
        let shape = |blocks| Launch::new(blocks, threads).shared_memory(shared);
        mock.explore_platform(2, meet(shape(fitting)))?;
        mock.explore_platform(2, meet(shape(fitting).cooperative()))?;
        let found = deadlock(mock.clone(), meet(shape(fitting + 1)));
        assert_eq!(found.cause, DeadlockCause::ResidentBlocks);
        assert_mentions(found, &[&format!("1 of its {} blocks", fitting + 1)]);
        assert!(
            mock.run_platform(meet(shape(fitting + 1).cooperative()))
                .is_err_and(|error| error.kind() != ErrorKind::CheckFailed)
        );
    }
    Ok(())
}

#[test]
fn a_fill_needs_room_on_the_device() {
    let found = deadlock(Mock::new().multiprocessors(1).checks(Checks::none().deadlocks(true)), |platform| {
        let (waiter, filler) = (first_stream(platform)?, first_stream(platform)?);
        let mut flag = waiter.zeros::<u64>(1)?;
        launch_grid(&waiter, "await", Launch::new(2, 1024), &[&flag, &1u64])?;
        platform.sleep(Duration::from_millis(1));
        filler.fill(&mut flag, u64::MAX)?;
        waiter.synchronize()
    });
    assert_eq!(found.cause, DeadlockCause::ResidentBlocks);
}

/// Each stream queues a kernel that waits for all the others, and then another kernel.
fn streams_meet(count: u64) -> impl Fn(&Platform) -> Result<()> {
    move |platform| {
        let streams = (0..count).map(|_| first_stream(platform)).collect::<Result<Vec<_>>>()?;
        let arrived = streams[0].zeros::<u64>(1)?;
        streams[0].synchronize()?;
        for stream in &streams {
            launch(stream, "meet", &[&arrived, &count])?;
            launch(stream, "dawdle", &[&0u64])?;
            platform.sleep(Duration::from_millis(1));
        }
        streams.iter().try_for_each(|stream| stream.synchronize())
    }
}

#[test]
fn only_so_many_streams_can_block() -> Result<()> {
    Mock::new().hardware_queues(4).explore_platform(4, streams_meet(4))?;
    assert_eq!(
        deadlock(Mock::new().hardware_queues(4), streams_meet(5)).cause,
        DeadlockCause::HardwareQueues
    );
    Ok(())
}

fn free_and_signal(free_first: bool) -> impl Fn(&Platform) -> Result<()> {
    move |platform| {
        let (waiter, sender) = (first_stream(platform)?, first_stream(platform)?);
        let (flag, backend) = (waiter.zeros::<u64>(1)?, platform.backend());
        waiter.synchronize()?;
        let unrelated = backend.allocate_pinned(0, 256)?;
        // SAFETY: nothing uses the allocation, and it is freed once.
        let free = |now: bool| if now { unsafe { backend.free_pinned(0, unrelated) } } else { Ok(()) };
        launch(&waiter, "await", &[&flag, &1u64])?;
        free(free_first)?;
        word_op(&sender, WordOp::Write(flag.slice(..)?.address(), 1))?;
        free(!free_first)?;
        waiter.synchronize().and(sender.synchronize())
    }
}

#[test]
fn a_free_waits_for_running_kernels() -> Result<()> {
    assert_eq!(deadlock(Mock::new(), free_and_signal(true)).cause, DeadlockCause::Free);
    Mock::new().explore_platform(8, free_and_signal(false))
}

#[test]
fn a_call_on_a_full_stream_waits() -> Result<()> {
    let program = |fills: usize| {
        move |team: Team| {
            let (stream, mut values) = (team.device().stream()?, team.device().alloc::<u32>(4)?);
            // Rank 1 joins the stream's barrier only once rank 0 has queued everything.
            if team.rank() == 1 {
                team.host_barrier()?;
            }
            team.barrier(&stream)?;
            (0..fills).try_for_each(|_| stream.fill(&mut values, 1))?;
            if team.rank() == 0 {
                team.host_barrier()?;
            }
            stream.synchronize()
        }
    };
    Mock::new().ranks(2).explore(2, program(500))?;
    let report = Mock::new().ranks(2).find(1, program(600))?.expect("a deadlock");
    assert_mentions(report, &["deadlock", "full with 512 pieces"]);
    Ok(())
}

#[test]
fn a_device_has_eight_hardware_queues_by_default() -> Result<()> {
    Mock::new().explore_platform(2, streams_meet(8))?;
    assert_eq!(deadlock(Mock::new(), streams_meet(9)).cause, DeadlockCause::HardwareQueues);
    Ok(())
}
