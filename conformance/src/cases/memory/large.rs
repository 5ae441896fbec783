//! Sizes that do not fit in 32 bits.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    let case = |bits: u32| {
        Case::on_device(14, format!("fills_and_copies_pass_2_to_the_{bits}"), move |cx| passes(cx, 1 << bits))
            .large()
    };
    vec![case(31), case(32)]
}

/// How much is checked at each end and round each boundary.
const WINDOW: usize = 64;

fn passes(cx: &Context, boundary: usize) -> Verdict {
    let (stream, len) = (cx.stream()?, boundary + 17);
    if cx.device().free_memory()? < 2 * len as u64 + (256 << 20) {
        return skip(format!("the device has no room for twice {len} bytes"));
    }
    let mut windows = vec![0, (1 << 31) - WINDOW / 2, len - WINDOW];
    windows.retain(|start| start + WINDOW <= len);
    let window = |buffer: &Buffer<u8>, start: usize| stream.download(&buffer.slice(start..start + WINDOW)?);
    // Each has one byte past the range, which nothing may change.
    let (mut from, mut to) = (stream.alloc::<u8>(len + 1)?, stream.alloc::<u8>(len + 1)?);
    for buffer in [&mut from, &mut to] {
        for &start in &windows {
            stream.fill(&mut buffer.slice_mut(start..=start + WINDOW)?, 1)?;
        }
    }
    stream.fill(&mut to.slice_mut(len..)?, 2)?;

    stream.fill(&mut from.slice_mut(..len)?, 0xa7)?;
    for &start in &windows {
        expect_same(&window(&from, start)?, &[0xa7; WINDOW])
            .map_err(|stop| stop.within(format!("fill at {start}")))?;
        stream.write(&mut from.slice_mut(start..start + WINDOW)?, &cx.random_for(start as u64, WINDOW))?;
    }
    stream.copy(&mut to.slice_mut(..len)?, &from.slice(..len)?)?;
    for &start in &windows {
        expect_same(&window(&to, start)?, &cx.random_for(start as u64, WINDOW))
            .map_err(|stop| stop.within(format!("copy at {start}")))?;
    }
    expect_same(&window(&to, boundary / 3)?, &[0xa7; WINDOW])?;
    expect_same(
        &[stream.download(&from.slice(len..)?)?, stream.download(&to.slice(len..)?)?].concat(),
        &[1, 2],
    )
}
