//! Running out of memory, and giving it back while work waits.

use std::sync::Arc;

use symgpu_hal::raw::{RawStream, Release};

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(4, running_out_trims_and_tries_again),
        on_device!(4, running_out_waits_for_dropped_memory),
        on_team!(4, running_out_takes_back_idle_heap_segments).ranks(2),
        on_team!(4, a_heap_that_runs_out_waits_for_dropped_buffers).ranks(2),
        on_team!(4, the_error_says_what_holds_the_memory).ranks(2),
        on_device!(9, memory_goes_back_beside_waiting_work),
        on_device!(9, memory_that_cannot_be_freed_yet_is_reused),
        Case::on_team(9, "a_server_stays_flat", |cx, team| server_stays_flat(cx, team, cx.scale(12, 100)))
            .ranks(2),
        Case::on_team(9, "a_server_stays_flat_over_1000_teams", |cx, team| server_stays_flat(cx, team, 1000))
            .ranks(2)
            .large(),
    ]
}

fn running_out_trims_and_tries_again(cx: &Context) -> Verdict {
    cx.platform().settle(TIMEOUT)?;
    let (device, tenth) = (cx.device(), cx.device().free_memory()? as usize / 10);
    drop(device.alloc::<u8>(5 * tenth)?);
    assert!(device.memory_usage().cached >= 5 * tenth);
    let _larger = device.alloc::<u8>(6 * tenth)?;
    assert_eq!(device.memory_usage().cached, 0);
    Ok(())
}

fn running_out_waits_for_dropped_memory(cx: &Context) -> Verdict {
    cx.platform().settle(TIMEOUT)?;
    let (stream, tenth) = (cx.stream()?, cx.device().free_memory()? as usize / 10);
    let (hold, platform) = (Hold::new(&stream)?, cx.platform().clone());
    stream.fill(&mut stream.alloc::<u8>(5 * tenth)?.slice_mut(..1)?, 1)?;
    let late = Task::spawn(cx.platform(), move || {
        platform.sleep(Duration::from_millis(2500));
        hold.release();
        Ok(())
    })?;
    stream.alloc::<u8>(6 * tenth)?;
    late.join()
}

/// Over half of the memory that each rank can have.
fn most_of_the_memory(cx: &Context, team: &Team) -> Result<usize> {
    team.host_barrier()?;
    let share = cx.device().free_memory()? as usize / team.ranks_on_card();
    Ok(team.all_gather(share / 10 * 6)?.into_iter().min().unwrap_or(0))
}

fn require_heap_on_device(team: &Team) -> Verdict {
    if team.transport() == NodeTransport::Peer { Ok(()) } else { skip("the heap is in host memory") }
}

fn running_out_takes_back_idle_heap_segments(cx: &Context, team: Team) -> Verdict {
    require_heap_on_device(&team)?;
    let (stream, bytes, kept) = (cx.stream()?, most_of_the_memory(cx, &team)?, team.zeros::<u32>(4)?);
    for _ in 0..2 {
        stream.fill(&mut team.alloc::<u8>(bytes)?.slice_mut(..1)?, 1)?;
        let ordinary = stream.alloc::<u8>(bytes)?;
        team.host_barrier()?;
        drop(ordinary);
        cx.device().trim();
        // The heap must still give all ranks the same places.
        super::super::team::exercise(cx, &team)?;
    }
    expect_same(&stream.download(&kept)?, &[0; 4])
}

fn a_heap_that_runs_out_waits_for_dropped_buffers(cx: &Context, team: Team) -> Verdict {
    require_heap_on_device(&team)?;
    let (stream, bytes) = (cx.stream()?, most_of_the_memory(cx, &team)?);
    for _ in 0..3 {
        let (mut buffer, hold, platform) =
            (team.alloc::<u8>(bytes)?, Hold::new(&stream)?, cx.platform().clone());
        stream.fill(&mut buffer.slice_mut(..1)?, 1)?;
        drop(buffer);
        let late = Task::spawn(cx.platform(), move || {
            platform.sleep(Duration::from_millis(100));
            hold.release();
            Ok(())
        })?;
        team.alloc::<u8>(bytes)?;
        late.join()?;
    }
    Ok(())
}

fn the_error_says_what_holds_the_memory(cx: &Context, team: Team) -> Verdict {
    require_heap_on_device(&team)?;
    let bytes = most_of_the_memory(cx, &team)?;
    let _held = team.alloc::<u8>(bytes)?;
    let error = cx.device().alloc::<u8>(bytes * team.ranks_on_card()).fails_with(ErrorKind::OutOfMemory)?;
    team.host_barrier()?;
    error.mentions(&["are free", "buffers hold", "symmetric heaps"])
}

fn require_frees_that_do_not_wait(cx: &Context) -> Verdict {
    let waits = |what| cx.platform().backend().release_waits(cx.device().ordinal(), what);
    if waits(Release::DeviceMemory) || waits(Release::Segment) {
        return skip("this backend's frees wait for running kernels");
    }
    Ok(())
}

fn memory_goes_back_beside_waiting_work(cx: &Context) -> Verdict {
    require_frees_that_do_not_wait(cx)?;
    let (side, stream, tenth) = (cx.stream()?, cx.stream()?, cx.device().free_memory()? as usize / 10);
    let _hold = Hold::new(&side)?;
    for tenths in 3..8 {
        stream.fill(&mut stream.alloc::<u8>(tenths * tenth)?.slice_mut(..1)?, 1)?;
    }
    Ok(stream.synchronize()?)
}

fn memory_that_cannot_be_freed_yet_is_reused(cx: &Context) -> Verdict {
    let (side, device) = (cx.stream()?, cx.device());
    let _hold = Hold::new(&side)?;
    let (before, _from_the_driver) = (device.pinned_usage().driver_allocations, Uncached::enter());
    (0..20).try_for_each(|_| device.pinned::<u8>(1 << 20).map(drop))?;
    let waits = cx.platform().backend().release_waits(device.ordinal(), Release::PinnedMemory);
    assert_eq!(device.pinned_usage().driver_allocations - before, if waits { 1 } else { 20 });
    Ok(())
}

/// A receive stays posted and another library's graph holds a collective, while buffers grow and teams come and go.
fn server_stays_flat(cx: &Context, team: Team, rounds: usize) -> Verdict {
    require_frees_that_do_not_wait(cx)?;
    team.set_timeout(Duration::from_secs(600));
    let (device, backend, peer) = (cx.device(), cx.platform().backend(), 1 - team.rank());
    let (side, stream, communicator) = (cx.stream()?, cx.stream()?, Communicator::new(&team)?);
    let (mut values, mut inbox, owner) = (stream.zeros::<u32>(4)?, side.zeros::<u32>(4)?, Arc::new(()));
    let native = RawStream { device: device.ordinal(), id: stream.native()? };
    // SAFETY: the stream is live, and the graph is never launched and is destroyed once.
    let graph = unsafe {
        backend.begin_capture(native)?;
        let captured = communicator.all_reduce_in_place(&stream, &mut values, Reduce::Sum);
        let graph = backend.end_capture(native)?;
        captured.map(|()| graph)?
    };
    // A communicator runs its calls in order, so each direction has its own.
    let towards = [Communicator::new(&team)?, Communicator::new(&team)?];
    team.host_barrier()?;
    towards[team.rank()].receive(&side, &mut inbox, peer)?;

    let serve = |round: usize| -> Result<()> {
        let mut batch = stream.alloc::<u32>((1 << 18) + (round << 14))?;
        stream.fill(&mut batch.slice_mut(..4)?, 1)?;
        // SAFETY: `batch` outlives the work, which the stream finishes below.
        let mut borrowed = unsafe { device.borrow_memory::<u32>(batch.view().address(), 4, owner.clone()) }?;
        let child = team.split(0, 0)?;
        child.zeros::<u32>(1000)?;
        Communicator::new(&child)?.all_reduce_in_place(&stream, &mut borrowed, Reduce::Sum)?;
        assert_eq!(stream.download(&borrowed)?, [2; 4]);
        Ok(())
    };
    let measure = || -> Result<[u64; 3]> {
        let is_released = || Ok((Arc::strong_count(&owner) == 1).then_some(()));
        cx.platform().wait_for(&"the owners of borrowed memory to be dropped", TIMEOUT, is_released)?;
        for _ in 0..2 {
            cx.platform().sleep(Duration::from_millis(100));
            device.trim();
            team.host_barrier()?;
        }
        let descriptors = std::fs::read_dir("/proc/self/fd")?.count();
        let shared = std::fs::read_to_string("/proc/self/maps")?
            .lines()
            .filter(|line| line.contains("memfd:"))
            .count();
        let figures = [device.info().total_memory - device.free_memory()?, descriptors as u64, shared as u64];
        team.host_barrier().map(|()| figures)
    };
    (0..4).try_for_each(serve)?;
    let before = measure()?;
    (4..4 + rounds).try_for_each(serve)?;
    let after = measure()?;
    cx.note(format!(
        "device bytes, descriptors and shared mappings: {before:?}, and after {rounds} teams {after:?}"
    ));

    towards[peer].send(&stream, &values, peer)?;
    // SAFETY: as above.
    unsafe { backend.destroy_graph(graph) }?;
    side.synchronize().and(stream.synchronize())?;
    // Each team that stayed would hold at least a segment of 2 MiB, and between processes a descriptor.
    let slack = [16 << 20, 8, 10];
    assert!((0..3).all(|at| after[at] <= before[at] + slack[at]), "{before:?} grew to {after:?}");
    Ok(())
}
