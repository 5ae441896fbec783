//! Getting memory, running out of it, and giving it back.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(1, allocations_are_aligned),
        on_device!(1, allocations_are_whole_and_apart),
        on_device!(1, zeroed_memory_is_zero_when_reused),
        on_device!(2, an_overflowing_size_is_refused),
        on_device!(2, running_out_leaves_the_device_usable),
        on_device!(3, freed_memory_goes_back_to_the_driver),
    ]
}

const SIZES: [usize; 8] = [1, 3, 255, 256, 257, 4097, 65_536, 300_001];

fn allocations_are_aligned(cx: &Context) -> Verdict {
    let (_from_the_driver, device) = (Uncached::enter(), cx.device());
    let pairs = SIZES.map(|size| Ok((device.alloc::<u8>(size)?, device.pinned::<u8>(size)?)));
    for (buffer, pinned) in &pairs.into_iter().collect::<Result<Vec<_>>>()? {
        for address in
            [buffer.view().address(), pinned.view().address(), pinned.as_slice()?.as_ptr().addr() as u64]
        {
            assert!(
                address != 0 && address.is_multiple_of(256),
                "{} bytes lie at {address:#x}",
                buffer.len()
            );
        }
    }
    Ok(())
}

fn allocations_are_whole_and_apart(cx: &Context) -> Verdict {
    let (_from_the_driver, stream) = (Uncached::enter(), cx.stream()?);
    let mut live = Vec::new();
    for size in [SIZES, SIZES].concat() {
        let (near, far) = (cx.random::<u8>(size), cx.random::<u8>(size));
        live.push((cx.device().pinned_from(&near)?, near, stream.upload(&far)?, far));
    }
    for (pinned, near, buffer, far) in &live {
        expect_same(&stream.download(buffer)?, far)?;
        expect_same(pinned.as_slice()?, near)?;
    }
    Ok(())
}

fn zeroed_memory_is_zero_when_reused(cx: &Context) -> Verdict {
    let stream = cx.stream()?;
    for size in SIZES {
        drop(stream.upload(&vec![0xffu8; size])?);
        expect_same(&stream.download(&stream.zeros::<u8>(size)?)?, &vec![0; size])?;
        drop(cx.device().pinned_from(&vec![0xffu8; size])?);
        expect_same(cx.device().pinned::<u8>(size)?.as_slice()?, &vec![0; size])?;
    }
    Ok(())
}

fn still_works(cx: &Context) -> Verdict {
    let (stream, values) = (cx.stream()?, cx.random::<u32>(100));
    expect_same(&stream.download(&stream.upload(&values)?)?, &values)
}

fn an_overflowing_size_is_refused(cx: &Context) -> Verdict {
    let stream = cx.stream()?;
    // The last wraps round to 8 bytes.
    for len in [usize::MAX / 4, usize::MAX / 8, usize::MAX, usize::MAX / 8 + 2] {
        let attempts = [
            cx.device().alloc::<u64>(len).map(drop),
            cx.device().pinned::<u64>(len).map(drop),
            stream.zeros::<u64>(len).map(drop),
        ];
        for attempt in attempts {
            attempt.fails_with(ErrorKind::InvalidArgument)?.mentions(&["overflows", &len.to_string()])?;
        }
    }
    still_works(cx)
}

fn running_out_leaves_the_device_usable(cx: &Context) -> Verdict {
    let (device, total) = (cx.device(), cx.device().info().total_memory as usize);
    let _some = device.alloc::<u8>(1 << 20)?;
    for bytes in [total, total + 1, isize::MAX as usize] {
        let error = device.alloc::<u8>(bytes).fails_with(ErrorKind::OutOfMemory)?;
        error.mentions(&["Device::alloc", &bytes.to_string()])?;
    }
    device.pinned::<u8>(1 << 60).fails_with(ErrorKind::OutOfMemory)?;
    still_works(cx)
}

fn freed_memory_goes_back_to_the_driver(cx: &Context) -> Verdict {
    // Large beside a driver's own pools, and beside what other processes may take meanwhile.
    let size = (cx.device().info().total_memory / 8).min(1 << 30);
    cx.platform().settle(TIMEOUT)?;
    let before = cx.device().free_memory()?;
    let buffer = cx.device().alloc::<u8>(size as usize)?;
    let during = cx.device().free_memory()?;
    drop(buffer);
    cx.device().trim();
    cx.platform().settle(TIMEOUT)?;
    let after = cx.device().free_memory()?;
    assert!(during + size / 2 < before, "allocating {size} bytes took free memory from {before} to {during}");
    assert!(during + size / 2 < after, "freeing {size} bytes took free memory from {during} to {after}");
    Ok(())
}
