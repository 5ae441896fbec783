//! Reusing memory, and giving it back.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(1, dropped_memory_is_reused_and_counted),
        on_device!(2, only_its_own_stream_reuses_busy_memory),
        on_device!(2, a_graph_s_memory_is_reused_only_after_it),
        on_device!(3, trimming_empties_the_cache),
        on_device!(3, an_uncached_scope_bypasses_the_cache),
        on_device!(5, random_work_on_four_streams_stays_flat),
    ]
}

const SIZE: usize = 1 << 16;

fn dropped_memory_is_reused_and_counted(cx: &Context) -> Verdict {
    let device = cx.device();
    let both = || Ok::<_, Error>((device.alloc::<u8>(SIZE)?, device.pinned::<u8>(SIZE - 1)?));
    let figures =
        |usage: MemoryUsage| (usage.in_use, usage.peak_in_use, usage.cached, usage.driver_allocations);
    let usages = || [device.memory_usage(), device.pinned_usage()].map(figures);
    let live = both()?;
    assert_eq!(usages(), [(SIZE, SIZE, 0, 1); 2]);
    drop(live);
    for _ in 0..100 {
        both()?;
    }
    assert_eq!(usages(), [(0, SIZE, SIZE, 1); 2]);
    Ok(())
}

fn only_its_own_stream_reuses_busy_memory(cx: &Context) -> Verdict {
    let (stream, other) = (cx.stream()?, cx.stream()?);
    let hold = Hold::new(&stream)?;
    let busy = stream.zeros::<u8>(SIZE)?.view().address();
    let elsewhere = [other.alloc::<u8>(SIZE)?, cx.device().alloc(SIZE)?];
    assert!(elsewhere.iter().all(|buffer| buffer.view().address() != busy));
    assert_eq!(stream.alloc::<u8>(SIZE)?.view().address(), busy);
    // Passing through a buffer that no work used must not make it look free.
    let third = other.alloc::<u8>(SIZE)?;
    assert_ne!(third.view().address(), busy);
    hold.release();
    stream.synchronize()?;
    assert_eq!(other.alloc::<u8>(SIZE)?.view().address(), busy);
    Ok(())
}

fn a_graph_s_memory_is_reused_only_after_it(cx: &Context) -> Verdict {
    let (stream, mut address) = (cx.stream()?, 0);
    let graph =
        stream.capture(|stream| stream.zeros::<u8>(SIZE).map(|made| address = made.view().address()))?;
    let hold = Hold::new(&stream)?;
    stream.replay(&graph)?;
    let while_it_lives = stream.alloc::<u8>(SIZE)?;
    drop(graph);
    let while_it_is_queued = cx.device().alloc::<u8>(SIZE)?;
    assert!([&while_it_lives, &while_it_is_queued].iter().all(|buffer| buffer.view().address() != address));
    hold.release();
    stream.synchronize()?;
    cx.platform().settle(TIMEOUT)?;
    assert_eq!(cx.device().alloc::<u8>(SIZE)?.view().address(), address);
    Ok(())
}

fn trimming_empties_the_cache(cx: &Context) -> Verdict {
    let (device, stream, values) = (cx.device(), cx.stream()?, cx.random::<u8>(SIZE));
    let live = stream.upload(&values)?;
    drop(stream.upload(&values)?);
    assert!(device.memory_usage().cached == SIZE && device.pinned_usage().cached >= SIZE);
    device.trim();
    assert_eq!((device.memory_usage().cached, device.pinned_usage().cached), (0, 0));
    expect_same(&stream.download(&live)?, &values)
}

fn an_uncached_scope_bypasses_the_cache(cx: &Context) -> Verdict {
    let device = cx.device();
    drop(device.alloc::<u8>(SIZE)?);
    let outer = Uncached::enter();
    drop(Uncached::enter());
    let exact = device.alloc::<u8>(SIZE - 1)?;
    drop(outer);
    let usage = device.memory_usage();
    assert_eq!((usage.in_use, usage.cached, usage.driver_allocations), (SIZE - 1, SIZE, 2));
    drop(exact);
    assert_eq!((device.memory_usage().in_use, device.memory_usage().cached), (0, SIZE));
    Ok(())
}

fn random_work_on_four_streams_stays_flat(cx: &Context) -> Verdict {
    const LIVE: usize = 16;
    const STEPS_BETWEEN_WAITS: usize = 100;
    let streams = (0..4).map(|_| cx.stream()).collect::<Result<Vec<_>>>()?;
    let (mut rng, pattern) = (cx.rng(0), cx.random::<u8>(2048));
    let whole = streams[0].upload(&pattern)?;
    let mut live: [Option<(Buffer<u8>, usize)>; LIVE] = Default::default();
    for _ in 0..cx.scale(20, 500) {
        streams.iter().try_for_each(Stream::synchronize)?;
        for _ in 0..STEPS_BETWEEN_WAITS {
            let (lane, len, slot) =
                (rng.usize(..4), rng.usize(1..=pattern.len()), &mut live[rng.usize(..LIVE)]);
            let stream = &streams[lane];
            let mut made = if rng.bool() { stream.alloc(len)? } else { cx.device().alloc(len)? };
            match slot.take().filter(|(old, _)| old.len() >= len) {
                Some((old, last)) => {
                    stream.wait(&streams[last].record()?)?;
                    stream.copy(&mut made, &old.slice(..len)?)?;
                }
                None => stream.copy(&mut made, &whole.slice(..len)?)?,
            }
            *slot = Some((made, lane));
        }
        for (buffer, last) in live.iter().flatten() {
            expect_same(&streams[*last].download(buffer)?, &pattern[..buffer.len()])?;
        }
    }
    let blocks = cx.device().memory_usage().driver_allocations as usize;
    assert!(blocks <= 2 * (LIVE + STEPS_BETWEEN_WAITS), "the cache grew to {blocks} blocks");
    Ok(())
}
