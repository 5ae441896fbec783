//! Correct programs that the mock must not report, and races that the library's own work must not hide.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use symgpu_hal::{Result, Stream};
use symgpu_kernels::{Communicator, OneSided, Reduce};
use symgpu_mock::{Cause, Finding, Mock};
use symgpu_team::{DmaQueues, Team};

const MILLISECOND: Duration = Duration::from_millis(1);

fn is_clean(program: fn(Team, Stream) -> Result<()>) -> Result<()> {
    Mock::new().ranks(2).explore(8, move |team| program(team.clone(), team.device().stream()?))
}

#[test]
fn a_half_written_buffer_may_be_reallocated() -> Result<()> {
    is_clean(|team, stream| {
        let mut list = team.alloc::<u32>(4)?;
        stream.fill(&mut list.slice_mut(..2)?, 1)?;
        team.realloc(&stream, &mut list, 8)?;
        stream.download(&list.slice(..2)?).map(drop)
    })
}

#[test]
fn a_pinned_buffer_that_many_streams_have_read_may_be_written_once_it_is_not_busy() -> Result<()> {
    is_clean(|team, _| {
        let (device, mut pinned) = (team.device(), team.device().pinned_from(&[1_u32; 4])?);
        let streams = (0..4).map(|_| device.stream()).collect::<Result<Vec<_>>>()?;
        for stream in &streams {
            stream.copy(&mut stream.alloc(4)?, &pinned)?;
            team.platform().sleep(MILLISECOND);
            // The allocator finds the copy done, which orders nothing.
            device.alloc::<u32>(4)?;
        }
        pinned.as_mut_slice().map(|values| values.fill(2))
    })
}

#[test]
fn a_pinned_buffer_that_a_graph_has_written_may_be_read_once_it_is_not_busy() -> Result<()> {
    is_clean(|team, stream| {
        let (ones, mut pinned) = (stream.upload(&[1_u32; 4])?, team.device().pinned(4)?);
        stream.replay(&stream.capture(|stream| stream.copy(&mut pinned, &ones))?)?;
        while pinned.as_slice().is_err() {
            team.platform().sleep(MILLISECOND);
        }
        pinned.as_slice().map(|values| assert_eq!(values, [1; 4]))
    })
}

#[test]
fn a_callback_may_tell_its_host_that_the_work_is_done() -> Result<()> {
    is_clean(|team, stream| {
        let (buffer, done) = (stream.zeros::<u32>(4)?, Arc::new(AtomicBool::new(false)));
        let flag = done.clone();
        stream.callback(move |_| flag.store(true, SeqCst))?;
        while !done.load(SeqCst) {
            team.platform().sleep(MILLISECOND);
        }
        team.device().stream()?.download(&buffer).map(drop)
    })
}

#[test]
fn a_slow_callback_is_no_deadlock() -> Result<()> {
    is_clean(|team, stream| {
        let platform = team.platform().clone();
        stream.callback(move |_| platform.sleep(Duration::from_secs(6)))?;
        stream.synchronize()
    })
}

#[test]
fn a_queue_that_is_seen_clean_has_finished() -> Result<()> {
    is_clean(|team, stream| {
        let (inbox, mut outbox) = (team.zeros::<u32>(64)?, stream.zeros::<u32>(64)?);
        stream.synchronize()?;
        let queues = DmaQueues::new(&team)?;
        let queue = queues.queue(1 - team.rank(), 0)?;
        queue.put(&inbox, &outbox)?;
        while queue.is_dirty() {
            team.platform().sleep(MILLISECOND);
        }
        stream.fill(&mut outbox, 2)?;
        stream.synchronize()
    })
}

#[test]
fn an_all_reduce_of_packets_orders_the_ranks() -> Result<()> {
    is_clean(|team, stream| {
        let (comm, inbox, mut loss) =
            (Communicator::new(&team)?, team.zeros::<u32>(4)?, stream.zeros::<f32>(1)?);
        team.put(&stream, &inbox, &stream.upload(&[7; 4])?, 1 - team.rank())?;
        comm.all_reduce_in_place(&stream, &mut loss, Reduce::Sum)?;
        assert_eq!(stream.download(&inbox)?, [7; 4]);
        Ok(())
    })
}

#[test]
fn every_rank_may_join_a_thread_that_queues_callbacks() -> Result<()> {
    Mock::new().ranks(4).explore(4, |team| {
        let work = || {
            let stream = team.device().stream()?;
            for round in 0..10u32 {
                stream.callback(|_| ())?;
                assert_eq!(stream.download(&stream.upload(&[round])?)?, [round]);
            }
            Ok(())
        };
        std::thread::scope(|scope| scope.spawn(work).join().unwrap())
    })
}

#[test]
fn reused_staging_memory_hides_no_race() -> Result<()> {
    for seed in 0..8 {
        let mock = if seed % 2 == 0 { Mock::new() } else { Mock::new().shared_device() };
        let run = mock.ranks(2).seed(seed).record(|team| {
            let comm = Communicator::new(&team)?;
            let (loader, compute) = (team.device().stream()?, team.device().stream()?);
            let (mut weights, mut out) = (compute.zeros::<f32>(64)?, compute.zeros::<f32>(64)?);
            compute.synchronize()?;
            loader.write(&mut weights, &[1.0; 64])?;
            (0..5).try_for_each(|_| comm.all_reduce_in_place(&compute, &mut out, Reduce::Sum))?;
            compute.synchronize()?;
            // This takes over the loader's staging block, but nothing has waited for the loader.
            compute.upload(&[7u32; 4])?;
            compute.copy(&mut out, &weights)?;
            compute.synchronize()
        })?;
        let found = run.findings();
        assert!(
            matches!(found, [Finding::Race(race)] if race.cause == Cause::MissingEventWait && race.count == 2),
            "{run:?}"
        );
    }
    Ok(())
}
