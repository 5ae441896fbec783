//! Seeds, replay and simulated time.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

use symgpu_hal::{Error, ErrorKind, Launch, Platform, Result};
use symgpu_kernels::{Communicator, OneSided, Reduce};
use symgpu_mock::{Cause, Checks, Finding, Mock};
use symgpu_team::{Team, TeamOptions};

use crate::support::*;

fn tickets(team: Team) -> Result<Vec<u32>> {
    let stream = team.device().stream()?;
    let (next, tickets) = (stream.zeros::<u32>(1)?, stream.alloc::<u32>(8)?);
    launch_grid(&stream, "take_ticket", Launch::new(8, 1), &[&next, &tickets])?;
    team.host_barrier()?;
    stream.download(&tickets)
}

#[test]
fn a_seed_replays_exactly_and_seeds_differ() -> Result<()> {
    let mut orders = HashSet::new();
    for seed in 0..12 {
        let mock = Mock::new().ranks(3).seed(seed);
        let (first, second) = (mock.record(tickets)?, mock.record(tickets)?);
        assert_eq!(first.log(), second.log());
        let order = first.into_result()?;
        assert_eq!(order, second.into_result()?);
        orders.insert(order);
    }
    assert!(orders.len() > 8, "{orders:?}");
    Ok(())
}

#[test]
fn ranks_get_their_devices() -> Result<()> {
    let ordinal = |team: Team| Ok(team.device().ordinal());
    assert_eq!(Mock::new().ranks(3).run(ordinal)?, [0, 1, 2]);
    assert_eq!(Mock::new().ranks(3).devices(2).run(ordinal)?, [0, 1, 0]);
    assert_eq!(Mock::new().ranks(3).shared_device().run(ordinal)?, [0, 0, 0]);
    Ok(())
}

fn unordered_read(platform: &Platform) -> Result<u32> {
    let (writer, reader) = (first_stream(platform)?, first_stream(platform)?);
    let mut value = writer.upload(&[1u32])?.labelled("value");
    writer.synchronize()?;
    writer.fill(&mut value, 2)?;
    Ok(reader.download(&value)?[0])
}

#[test]
fn without_checks_a_missing_wait_shows_as_a_wrong_value() -> Result<()> {
    let run = |seed| Mock::new().checks(Checks::none()).seed(seed).run_platform(unordered_read);
    assert_eq!((0..40).map(run).collect::<Result<HashSet<_>>>()?, HashSet::from([1, 2]));
    Ok(())
}

#[test]
fn a_race_fails_every_schedule_with_its_seed() {
    for seed in 0..8 {
        let error = Mock::new().seed(seed).run_platform(unordered_read).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::CheckFailed);
        assert_mentions(error, &["`value`", "schedules.rs", &format!("SYMGPU_SEED={seed}")]);
    }
}

#[test]
fn a_race_is_reported_in_place_of_the_panic_that_it_caused() {
    let found = finding(Mock::new(), |platform| panic!("read {}", unordered_read(platform)?));
    assert!(matches!(found, Finding::Race(race) if race.cause == Cause::MissingEventWait));
}

#[test]
fn the_programs_own_error_is_returned() {
    let program =
        |team: Team| if team.rank() == 1 { Err(Error::invalid("mine")) } else { team.host_barrier() };
    assert_eq!(Mock::new().ranks(2).explore(3, program).unwrap_err().cause(), "mine");
}

#[test]
fn a_panic_prints_the_seed_that_replays_it() {
    if is_child() {
        let picky = |team| tickets(team).map(|tickets| assert_ne!(tickets[0], 5, "in {tickets:?}"));
        return Mock::new().explore(200, picky).unwrap();
    }
    let run = |seed: &str| {
        let output = child("schedules::a_panic_prints_the_seed_that_replays_it")
            .env("SYMGPU_SEED", seed)
            .output()
            .unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    let line = |text: &str, marker: &str| {
        text.split(marker).nth(1).and_then(|rest| rest.lines().next()).unwrap().to_owned()
    };
    let (passed, explored) = run("");
    assert!(!passed);
    let (passed, replayed) = run(&line(&explored, "SYMGPU_SEED="));
    assert!(!passed);
    assert_eq!(line(&explored, "failed: in "), line(&replayed, "failed: in "));
    assert_mentions(run("soon").1, &["SYMGPU_SEED must be a whole number"]);
}

#[test]
fn sleeps_and_slow_kernels_take_simulated_time() -> Result<()> {
    Mock::new().explore_platform(4, |platform| {
        let (stream, start) = (first_stream(platform)?, platform.now());
        platform.sleep(Duration::from_secs(3600));
        assert_eq!((platform.now() - start).as_secs(), 3600);
        let before = stream.record_timed()?;
        launch(&stream, "dawdle", &[&60_000_000_000u64])?;
        let after = stream.record_timed()?;
        after.synchronize()?;
        assert!((60..70).contains(&after.elapsed_since(&before)?.as_secs()));
        Ok(())
    })
}

#[test]
fn a_loop_that_polls_an_event_ends() -> Result<()> {
    Mock::new().explore_platform(8, |platform| {
        let stream = first_stream(platform)?;
        let values = stream.upload(&[1u32])?;
        launch(&stream, "dawdle", &[&100_000u64])?;
        launch(&stream, "add_one", &[&values])?;
        let event = stream.record()?;
        while !event.is_reached()? {}
        assert_eq!(first_stream(platform)?.download(&values)?, [2]);
        Ok(())
    })
}

#[test]
fn a_rank_may_use_threads_of_its_own() -> Result<()> {
    Mock::new().ranks(2).explore(4, |team| {
        let stream = team.device().stream()?;
        let values = stream.upload(&[1u32])?;
        let work = || launch(&stream, "add_one", &[&values]).and_then(|()| stream.download(&values));
        assert_eq!(std::thread::scope(|scope| scope.spawn(work).join().unwrap())?, [2]);
        team.host_barrier()
    })
}

#[test]
fn a_rank_at_its_own_barrier_is_reported() -> Result<()> {
    let barrier = Arc::new(Barrier::new(3));
    let mock = Mock::new().ranks(3).blocked_limit(Duration::from_millis(500));
    let report = mock.find(1, move |_| Ok(_ = barrier.wait()))?.unwrap();
    assert!(
        matches!(&report.findings[..], [Finding::BlockedOutside(waiter)] if waiter.culprit.rank.is_some())
    );
    assert_mentions(report, &["blocked outside the HAL", "after Team::threads"]);
    Ok(())
}

#[test]
fn a_rank_that_never_comes_back_is_left_behind() {
    let found = finding(Mock::new().blocked_limit(Duration::from_millis(50)), |_| {
        let (_sender, receiver) = mpsc::channel::<()>();
        Ok(_ = receiver.recv())
    });
    assert!(matches!(found, Finding::BlockedOutside(_)));
}

#[test]
fn a_rank_may_compute_for_longer_but_not_spin_for_good() -> Result<()> {
    Mock::new().blocked_limit(Duration::from_millis(200)).run_platform(|_| {
        let start = std::time::Instant::now();
        while start.elapsed() < Duration::from_millis(400) {}
        Ok(())
    })?;
    static RELEASED: AtomicBool = AtomicBool::new(false);
    let found = finding(Mock::new().blocked_limit(Duration::from_millis(30)), |_| {
        while !RELEASED.load(Ordering::Relaxed) {
            std::hint::spin_loop();
        }
        Ok(())
    });
    RELEASED.store(true, Ordering::Relaxed);
    assert!(matches!(found, Finding::BlockedOutside(_)));
    Ok(())
}

#[test]
fn an_endless_kernel_is_reported() {
    let found = finding(Mock::new().instruction_limit(10_000), |platform| {
        let stream = first_stream(platform)?;
        launch(&stream, "count", &[&stream.zeros::<u64>(1)?, &u32::MAX])?;
        stream.synchronize()
    });
    assert_mentions(found, &["still running after 10000 instructions", "count, PTX line"]);
}

#[test]
fn collectives_replay_exactly() -> Result<()> {
    let program = |team: Team| {
        let (streams, communicator) =
            ([team.device().stream()?, team.device().stream()?], Communicator::new(&team)?);
        for (stream, len) in streams.iter().zip([10, 10_000]) {
            let mut values = stream.zeros::<f32>(len)?;
            communicator.all_reduce_in_place(stream, &mut values, Reduce::Sum)?;
            team.barrier(stream)?;
        }
        streams.iter().try_for_each(|stream| stream.synchronize())
    };
    for (seed, stream_waits) in [(0, false), (1, false), (2, true)] {
        let mock =
            Mock::new().ranks(3).seed(seed).team_options(TeamOptions::new().stream_waits(stream_waits));
        let (first, second) = (mock.record(program)?, mock.record(program)?);
        assert!(first.log() == second.log(), "seed {seed}");
        first.into_result()?;
    }
    Ok(())
}

#[test]
fn impossible_settings_are_refused() {
    let mocks = [
        Mock::new().ranks(0),
        Mock::new().devices(0),
        Mock::new().ranks(usize::MAX),
        Mock::new().multiprocessors(0),
        Mock::new().blocks_per_multiprocessor(0),
        Mock::new().hardware_queues(0),
        Mock::new().max_descriptor_bytes(0),
    ];
    for mock in mocks {
        assert_eq!(mock.run(|_| Ok(())).unwrap_err().kind(), ErrorKind::InvalidArgument, "{mock:?}");
        assert_eq!(mock.platform().unwrap_err().kind(), ErrorKind::InvalidArgument, "{mock:?}");
    }
    assert_eq!(Mock::new().explore(0, |_| Ok(())).unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
fn a_later_schedule_may_explain_a_failure() {
    let runs = AtomicUsize::new(0);
    let found = finding(Mock::new(), move |platform| match runs.fetch_add(1, Ordering::Relaxed) {
        0..3 => Err(Error::invalid("wrong numbers")),
        _ => unordered_read(platform).map(drop),
    });
    assert!(matches!(found, Finding::Race(_)));
}
