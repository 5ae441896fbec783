//! A rank's queued work gets its right result however the rank loses all that the work uses.

#![cfg(feature = "mock")]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use symgpu::mock::MockBackend;
use symgpu::prelude::*;
use symgpu::{
    Algorithm, Communicator, CommunicatorOptions, ErrorKind, Mock, Reduce, Result, Team, TeamOptions,
};

const PARTS: usize = 5;
const ORDERS: usize = 120;

type Parts = Vec<Box<dyn Any>>;

/// Queues work of every kind that waits for the other rank, which is late, and gives all that it uses to `lose`.
fn survive(team: Team, lose: impl FnOnce(Parts)) -> Result<()> {
    let (rank, device) = (team.rank(), team.device().clone());
    let options = CommunicatorOptions::new().dma(true).scratch_bytes(64 << 10).max_blocks(1);
    let communicator = Communicator::with_options(&team, options)?;
    let (stream, reader, shared) = (device.stream()?, device.stream()?, team.alloc_multicast::<u32>(2)?);
    let (own, mut sums, mut result) =
        (stream.upload(&[rank as u32 + 1])?, device.alloc(2)?, device.alloc(4)?);
    let graph = stream.capture(|stream| {
        team.multicast_store(stream, shared.multicast().slice(rank..=rank)?, &own)?;
        team.barrier(stream)?;
        communicator.all_reduce(stream, &mut sums, &shared, Reduce::Sum)
    })?;
    team.platform().sleep(Duration::from_millis(5) * rank as u32);
    stream.replay(&graph)?;
    communicator.using(Algorithm::Dma)?.all_gather(&stream, &mut result, &sums)?;
    reader.wait(&stream.record()?)?;

    drop((own, sums));
    lose(vec![Box::new(team), Box::new(communicator), Box::new(stream), Box::new(shared), Box::new(graph)]);
    assert_eq!(reader.download(&result)?, [2, 4, 2, 4]);
    Ok(())
}

fn drop_in_order(mut parts: Parts, mut order: usize) {
    for left in (1..=PARTS).rev() {
        parts.remove(order % left);
        order /= left;
    }
}

/// The runner also reports any race, use after free or leak.
#[test]
fn drops_in_every_order() -> Result<()> {
    (0..ORDERS / 2).try_for_each(|run| {
        let options = TeamOptions::new().stream_waits(run % 2 == 1);
        let mock = Mock::new().ranks(2).multicast(true).team_options(options).seed(run as u64);
        let order = move |rank| run + rank * ORDERS / 2;
        mock.run(move |team| {
            let order = order(team.rank());
            survive(team, |parts| drop_in_order(parts, order))
        })
        .map(drop)
    })
}

#[test]
fn forgetting_any_part() -> Result<()> {
    let platform = Mock::new().devices(2).multicast(true).platform()?;
    for index in 0..PARTS {
        Team::threads(&platform, 2, |team| survive(team, |mut parts| std::mem::forget(parts.remove(index))))?;
    }
    assert_eq!(MockBackend::of(&platform).unwrap().findings().len(), 0);
    Ok(())
}

#[test]
fn a_panic_aborts_the_team_and_leaks_nothing() -> Result<()> {
    let platform = Mock::new().devices(2).multicast(true).platform()?;
    let unwind = |parts: Parts| {
        let unwound = catch_unwind(AssertUnwindSafe(move || {
            let _parts = parts;
            resume_unwind(Box::new("on purpose"))
        }));
        assert!(unwound.is_err());
    };
    let error = Team::threads(&platform, 2, |team| survive(team, unwind)).unwrap_err();
    assert!(error.kind() == ErrorKind::Aborted && error.cause().contains("panicked"), "{error}");
    platform.settle(Duration::from_secs(60))?;
    assert_eq!(MockBackend::of(&platform).unwrap().live_resources(), [""; 0]);
    Ok(())
}
