//! The cases of `docs/contract/heap.md`.

mod registered;
mod sleep;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::team::{exercise, same_everywhere};
use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![
        on_team!(1, every_rank_reaches_every_copy),
        on_team!(1, zero_lengths_succeed).ranks(2),
        on_team!(2, zeroing_is_done_on_all_ranks).ranks(3),
        on_team!(2, copies_are_aligned).ranks(2),
        on_team!(2, the_longest_request_wins).ranks(3),
        on_team!(3, different_requests_are_named).ranks(3),
        on_team!(3, one_rank_is_out_of_memory).ranks(3),
        on_team!(3, bad_requests_are_refused).ranks(2),
        on_team!(4, the_heap_grows_and_nothing_moves).ranks(2),
        on_team!(4, the_heap_stays_flat).ranks(3),
        on_team!(5, realloc_keeps_the_contents).ranks(3),
        on_team!(5, a_failed_realloc_loses_nothing).ranks(2),
        on_team!(6, a_dropped_buffer_takes_late_puts).ranks(2),
        on_team!(6, queued_work_keeps_its_block).ranks(2),
        on_team!(6, a_panicking_rank_leaves_its_copy_mapped).ranks(2),
        on_team!(6, a_buffer_outlives_its_team).ranks(2),
        on_team!(7, trim_gives_memory_back).ranks(2),
        on_team!(8, different_buffers_in_a_collective_are_an_error).ranks(2),
    ];
    cases.extend(registered::cases());
    cases.extend(sleep::cases());
    cases
}

const MIB: usize = 1 << 20;

fn next(team: &Team) -> usize {
    (team.rank() + 1) % team.size()
}

fn every_rank_reaches_every_copy(cx: &Context, team: Team) -> Verdict {
    exercise(cx, &team)?;
    let (other, buffer) = (team.alloc::<u32>(10)?, team.alloc::<u32>(10)?);
    let place = |view| team.locate(view).map(|located| located.id).expect("it is in the heap");
    let places = [place(other.view()), place(buffer.view()), place(buffer.slice(1..)?)];
    assert!(places[0] != places[1] && places[1] != places[2]);
    assert_eq!(team.all_gather(places)?, vec![places; team.size()]);
    assert!(team.locate(cx.device().alloc::<u32>(1)?.view()).is_none());
    Ok(())
}

fn zero_lengths_succeed(cx: &Context, team: Team) -> Verdict {
    let (stream, mut empty) = (cx.stream()?, team.zeros::<f32>(0)?);
    assert_eq!((empty.len(), team.alloc::<()>(5)?.len()), (0, 5));
    assert_eq!(team.heap_usage(), HeapUsage::default());
    team.put(&stream, &empty, &empty, next(&team))?;
    team.realloc(&stream, &mut empty, 3)?;
    expect_same(&stream.download(&empty)?, &[0.0; 3])?;
    team.realloc(&stream, &mut empty, 0)?;
    expect_same(&stream.download(&empty)?, &[])
}

fn zeroing_is_done_on_all_ranks(cx: &Context, team: Team) -> Verdict {
    let (stream, len) = (cx.stream()?, cx.scale(999, 8 * MIB + 3));
    let mut seen = stream.alloc::<u8>(len)?;
    for _ in 0..3 {
        let mut buffer = team.zeros::<u8>(len)?;
        team.get(&stream, &mut seen, &buffer, next(&team))?;
        expect_same(&stream.download(&seen)?, &vec![0; len])?;
        team.barrier(&stream)?;
        stream.fill(&mut buffer, 0xff)?;
        stream.synchronize()?;
    }
    assert_eq!(team.heap_usage().buffers, 1, "the dirty block should have been reused");
    Ok(())
}

fn copies_are_aligned(cx: &Context, team: Team) -> Verdict {
    let (stream, mut kept) = (cx.stream()?, Vec::new());
    for align in [1, 512, 4096, 64 << 10, 2 * MIB, 8192] {
        let mut buffer = team.alloc_with::<u8>(300, AllocOptions::new().align(align).zeroed(true))?;
        team.put(&stream, &buffer, &stream.upload(&[7; 300])?, next(&team))?;
        assert!(buffer.view().address().is_multiple_of(align.max(256) as u64));
        team.realloc(&stream, &mut buffer, 301)?;
        assert!(buffer.view().address().is_multiple_of(align.max(256) as u64));
        expect_same(&stream.download(&buffer)?[299..], &[7, 0])?;
        kept.push(buffer);
    }
    Ok(())
}

fn the_longest_request_wins(_: &Context, team: Team) -> Verdict {
    let buffer =
        team.alloc_with::<f64>([341, 0, 342][team.rank()], AllocOptions::new().max_over_ranks(true))?;
    assert_eq!(buffer.len(), 342);
    Ok(())
}

fn different_requests_are_named(cx: &Context, team: Team) -> Verdict {
    let refused = |result: Result<()>, words: &[&str]| {
        same_everywhere(&team, result.fails_with(ErrorKind::Mismatch)?)?.mentions(words)?;
        exercise(cx, &team)
    };
    let (odd, floats) = (team.rank() == 0, |len| team.alloc::<f32>(len).map(drop));
    refused(floats(341 + usize::from(odd)), &["342 elements on rank 0", "341 elements on ranks 1, 2"])?;
    refused(floats(if odd { 0 } else { 5 }), &["0 elements on rank 0", "5 elements"])?;
    refused(
        if odd { team.alloc::<u32>(5).map(drop) } else { floats(5) },
        &["u32 (4 bytes) on rank 0", "f32"],
    )?;
    refused(if odd { team.zeros::<f32>(5).map(drop) } else { floats(5) }, &["zeroed true", "on rank 0"])
}

fn one_rank_is_out_of_memory(cx: &Context, team: Team) -> Verdict {
    let kept = team.zeros::<u8>(100)?;
    // The error names the size of the segment, which is rounded up.
    let bytes = (2 * cx.device().info().total_memory as usize).next_power_of_two();
    let error = same_everywhere(&team, team.alloc::<u8>(bytes).fails_with(ErrorKind::OutOfMemory)?)?;
    error.mentions(&["rank 0", &bytes.to_string()])?;

    // Only rank 1 may not grow, so the others must undo what they have made.
    let (before, scope) = (team.heap_usage(), (team.rank() == 1).then(NoGrowth::enter));
    let refused = team.alloc::<u8>(before.reserved + 1).fails_with(ErrorKind::GrowthForbidden)?;
    drop(scope);
    same_everywhere(&team, refused)?.mentions(&["rank 1"])?;
    assert_eq!(team.heap_usage(), before);
    team.alloc::<u8>(before.reserved + 1)?;
    expect_same(&cx.stream()?.download(&kept)?, &[0; 100])?;
    exercise(cx, &team)
}

fn bad_requests_are_refused(cx: &Context, team: Team) -> Verdict {
    let overflows = team.alloc::<u64>(if team.rank() == 1 { usize::MAX / 4 } else { 1 });
    overflows.fails_with(ErrorKind::InvalidArgument)?.mentions(&["rank 1", "overflows"])?;
    team.alloc::<u8>(isize::MAX as usize).fails_with(ErrorKind::OutOfMemory)?;
    for align in [0, 3, 4 * MIB] {
        team.alloc_with::<u8>(1, AllocOptions::new().align(align)).fails_with(ErrorKind::InvalidArgument)?;
    }
    exercise(cx, &team)
}

fn the_heap_grows_and_nothing_moves(cx: &Context, team: Team) -> Verdict {
    let (stream, mut buffers) = (cx.stream()?, Vec::new());
    for (index, len) in [100, MIB, 3 * MIB, 7, 9 * MIB, MIB].into_iter().enumerate() {
        let buffer = team.alloc::<u8>(len)?;
        let mark = stream.upload(&[index as u8, team.rank() as u8])?;
        team.put(&stream, &buffer.slice(..2)?, &mark, next(&team))?;
        team.put(&stream, &buffer.slice(len - 2..)?, &mark, next(&team))?;
        buffers.push(buffer);
    }
    team.barrier(&stream)?;
    for (index, buffer) in buffers.iter().enumerate() {
        for end in [buffer.slice(..2)?, buffer.slice(buffer.len() - 2..)?] {
            expect_same(&stream.download(&end)?, &[index as u8, next(&team) as u8])?;
        }
    }
    let usage = team.heap_usage();
    assert_eq!((usage.buffers, usage.in_use, usage.peak_in_use), (6, 14 * MIB + 512, 14 * MIB + 512));
    assert!(usage.segments > 1 && usage.reserved >= usage.in_use, "{usage:?}");
    Ok(())
}

fn the_heap_stays_flat(cx: &Context, team: Team) -> Verdict {
    team.alloc::<u8>(MIB)?;
    let first = team.heap_usage();
    for _ in 0..cx.scale(100, 10_000) {
        team.alloc::<u8>(MIB)?;
    }
    assert_eq!(team.heap_usage(), first);
    Ok(())
}

fn realloc_keeps_the_contents(cx: &Context, team: Team) -> Verdict {
    let (stream, mut buffer) = (cx.stream()?, team.alloc::<u16>(1001)?);
    // Nothing waits for this put but the realloc.
    team.put(&stream, &buffer, &stream.upload(&cx.random_for(next(&team) as u64, 1001))?, next(&team))?;
    let mut expected = cx.random_for::<u16>(team.rank() as u64, 1001);
    for len in [5000, 5000, 17, cx.scale(20_000, 3 * MIB)] {
        team.realloc(&stream, &mut buffer, len)?;
        expected.resize(len, 0);
        expect_same(&stream.download(&buffer)?, &expected)?;
    }
    team.trim()?;
    assert_eq!(team.heap_usage().buffers, 1);
    Ok(())
}

fn a_failed_realloc_loses_nothing(cx: &Context, team: Team) -> Verdict {
    let (stream, values) = (cx.stream()?, cx.random::<u8>(64));
    let mut buffers = [team.alloc::<u8>(64)?, team.alloc::<u8>(64)?];
    stream.write(&mut buffers[0], &values)?;
    team.realloc(&stream, &mut buffers[team.rank()], 9)
        .fails_with(ErrorKind::Mismatch)?
        .mentions(&["the buffer"])?;
    team.realloc(&stream, &mut buffers[0], 9 + team.rank()).fails_with(ErrorKind::Mismatch)?;
    let too_many = 2 * cx.device().info().total_memory as usize;
    team.realloc(&stream, &mut buffers[0], too_many).fails_with(ErrorKind::OutOfMemory)?;
    team.split(0, 0)?.realloc(&stream, &mut buffers[0], 9).fails_with(ErrorKind::InvalidArgument)?;
    expect_same(&stream.download(&buffers[0])?, &values)
}

fn a_dropped_buffer_takes_late_puts(cx: &Context, team: Team) -> Verdict {
    let stream = cx.stream()?;
    let old = Some(team.alloc::<u32>(1000)?).filter(|_| team.rank() == 1);
    team.trim()?;
    let new = team.zeros::<u32>(1000)?;
    if let Some(old) = &old {
        team.put(&stream, old, &stream.upload(&[7; 1000])?, 0)?;
    }
    team.barrier(&stream)?;
    expect_same(&stream.download(&new)?, &[0; 1000])
}

fn queued_work_keeps_its_block(cx: &Context, team: Team) -> Verdict {
    let (stream, old) = (cx.stream()?, team.alloc::<u32>(1000)?);
    let sevens = stream.upload(&[7; 1000])?;
    let hold = (team.rank() == 1).then(|| Hold::new(&stream)).transpose()?;
    if hold.is_some() {
        team.put(&stream, &old, &sevens, 0)?;
    }
    drop(old);
    let new = team.zeros::<u32>(1000)?;
    drop(hold);
    team.barrier(&stream)?;
    expect_same(&stream.download(&new)?, &[0; 1000])?;
    team.trim()?;
    assert_eq!(team.heap_usage().buffers, 1, "the block should be free once the put is done");
    Ok(())
}

fn a_panicking_rank_leaves_its_copy_mapped(cx: &Context, team: Team) -> Verdict {
    let (stream, part) = (cx.stream()?, team.split(0, 0)?);
    let buffer = part.alloc::<u32>(1000)?;
    if team.rank() == 0 {
        team.host_barrier()?;
        let unwound = catch_unwind(AssertUnwindSafe(move || {
            let _held = (buffer, part);
            resume_unwind(Box::new(()))
        }));
        assert!(unwound.is_err());
        team.host_barrier()?;
        return Ok(team.host_barrier()?);
    }
    let (values, mut back) = (cx.random::<u32>(1000), stream.alloc(1000)?);
    let (source, hold) = (stream.upload(&values)?, Hold::new(&stream)?);
    part.put(&stream, &buffer, &source, 0)?;
    part.get(&stream, &mut back, &buffer, 0)?;
    team.host_barrier()?;
    team.host_barrier()?;
    cx.pause();
    hold.release();
    // A simulator leaves the abort to `Team::threads`, which never sees this panic.
    if !cx.platform().backend().host().takes_turns() {
        stream.synchronize().fails_with(ErrorKind::Aborted)?.mentions(&["rank 0", "panicked"])?;
    }
    drop(part);
    expect_same(&stream.download(&back)?, &values)?;
    Ok(team.host_barrier()?)
}

fn a_buffer_outlives_its_team(cx: &Context, team: Team) -> Verdict {
    let (stream, values, mut buffer) = (cx.stream()?, cx.random::<u64>(100), team.alloc(100)?);
    drop(team);
    cx.pause();
    stream.write(&mut buffer, &values)?;
    expect_same(&stream.download(&buffer)?, &values)
}

/// The bytes of shared host memory that the teams of this process map.
pub(super) fn mapped_host_memory() -> Result<u64> {
    let size = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(u64::from_str_radix(end, 16).ok()? - u64::from_str_radix(start, 16).ok()?)
    };
    Ok(std::fs::read_to_string("/proc/self/maps")?
        .lines()
        .filter(|line| line.contains("memfd:symgpu-team"))
        .filter_map(size)
        .sum())
}

fn trim_gives_memory_back(cx: &Context, team: Team) -> Verdict {
    let (kept, bytes) = (team.zeros::<u8>(100)?, cx.scale(32 * MIB, 2048 * MIB));
    let (before, large) = (team.heap_usage(), team.alloc::<u8>(bytes)?);
    assert_eq!(team.trim()?, 0);
    let held = || match team.transport() {
        NodeTransport::Host => mapped_host_memory(),
        _ => Ok(cx.device().info().total_memory - cx.device().free_memory()?),
    };
    let held_before = held()?;
    team.host_barrier()?;
    drop(large);
    assert_eq!(team.trim()?, bytes);
    cx.platform().settle(TIMEOUT)?;
    team.host_barrier()?;
    assert!(held()? + bytes as u64 / 2 <= held_before, "the memory has not been given back");
    let after = team.heap_usage();
    assert_eq!((after.reserved, after.in_use, after.segments), (before.reserved, before.in_use, 1));
    expect_same(&cx.stream()?.download(&kept)?, &[0; 100])?;
    exercise(cx, &team)
}

fn different_buffers_in_a_collective_are_an_error(cx: &Context, team: Team) -> Verdict {
    let (stream, communicator) = (cx.stream()?, Communicator::new(&team)?);
    let mut buffers = [team.zeros::<f32>(MIB)?, team.zeros::<f32>(MIB)?];
    let reduced = communicator.all_reduce_in_place(&stream, &mut buffers[team.rank()], Reduce::Sum);
    reduced.and_then(|()| stream.synchronize()).fails_with(ErrorKind::Mismatch)?.mentions(&["buffers"])
}
