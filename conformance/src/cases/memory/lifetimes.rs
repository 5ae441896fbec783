//! Memory that is dropped while in use, and pinned memory that the host shares with the device.

use std::ptr::NonNull;

use symgpu_hal::extend::{HostWords, Usage};
use symgpu_hal::raw::Direction;

use crate::author::*;
use crate::cases::kernel::probes::{PROBES, Waits};

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::on_device(9, "another_stream_reads_a_dropped_buffer", reads_a_dropped_buffer),
        Case::on_device(9, "another_stream_reads_a_dropped_uncached_buffer", |cx| {
            let _from_the_driver = Uncached::enter();
            reads_a_dropped_buffer(cx)
        }),
        on_device!(9, a_dropped_pinned_buffer_outlives_its_copies),
        on_device!(10, allocating_and_dropping_pass_a_waiting_kernel),
        on_team!(10, allocating_and_dropping_pass_a_waiting_rank).ranks(2).threads(),
        on_device!(11, pinned_memory_is_busy_while_work_uses_it),
        on_device!(11, later_work_keeps_no_pinned_memory_busy),
        on_device!(12, the_host_and_a_running_kernel_see_each_other),
        on_device!(13, existing_host_memory_can_be_pinned).unchecked(),
    ]
}

fn reads_a_dropped_buffer(cx: &Context) -> Verdict {
    let (a, b, values) = (cx.stream()?, cx.stream()?, cx.random::<u32>(5000));
    let (source, mut copy) = (a.upload(&values)?, b.alloc(values.len())?);
    b.wait(&a.record()?)?;
    let hold = Hold::new(&b)?;
    b.copy(&mut copy, &source)?;
    drop(source);
    cx.pause();
    let _squatters = [a.zeros::<u32>(values.len())?, a.zeros(values.len())?];
    a.synchronize()?;
    hold.release();
    expect_same(&b.download(&copy)?, &values)
}

fn a_dropped_pinned_buffer_outlives_its_copies(cx: &Context) -> Verdict {
    let (stream, values) = (cx.stream()?, cx.random::<u32>(5000));
    let mut buffer = stream.alloc(values.len())?;
    let hold = Hold::new(&stream)?;
    stream.copy(&mut buffer, &cx.device().pinned_from(&values)?)?;
    stream.copy(&mut cx.device().pinned(values.len())?, &buffer)?;
    let squatters = [cx.device().pinned::<u32>(values.len())?, cx.device().pinned(values.len())?];
    hold.release();
    expect_same(&stream.download(&buffer)?, &values)?;
    squatters.iter().try_for_each(|squatter| expect_same(squatter.as_slice()?, &vec![0; values.len()]))
}

fn allocating_and_dropping_pass_a_waiting_kernel(cx: &Context) -> Verdict {
    let (stream, kernel) = (cx.stream()?, PROBES.kernel(cx.device(), "await_flag")?);
    let (flag, seen) = (HostWords::new(cx.device(), 1)?, stream.zeros::<u32>(1)?);
    // SAFETY: these are the kernel's types, and its wait is bounded.
    unsafe { stream.launch(&kernel, Launch::new(1, 1), &[&flag, &seen, &Waits]) }?;
    churn(cx)?;
    flag.store(0, 1);
    expect_same(&stream.download(&seen)?, &[1])
}

fn allocating_and_dropping_pass_a_waiting_rank(cx: &Context, team: Team) -> Verdict {
    let (stream, communicator) = (cx.stream()?, Communicator::new(&team)?);
    let mut values = stream.upload(&[1 + team.rank() as u32; 100])?;
    if team.rank() == 1 {
        churn(cx)?;
    }
    communicator.all_reduce_in_place(&stream, &mut values, Reduce::Sum)?;
    expect_same(&stream.download(&values)?, &[3; 100])
}

/// Takes device and pinned memory from the driver, and drops it.
fn churn(cx: &Context) -> Verdict {
    let _from_the_driver = Uncached::enter();
    for _ in 0..2 {
        cx.pause();
        drop((cx.device().alloc::<u8>(3 << 20)?, cx.device().pinned::<u8>(1 << 16)?));
    }
    cx.pause();
    Ok(())
}

fn pinned_memory_is_busy_while_work_uses_it(cx: &Context) -> Verdict {
    let (stream, values) = (cx.stream()?, cx.random::<u32>(100));
    let (mut read, mut written) = (cx.device().pinned_from(&values)?, cx.device().pinned(100)?);
    let mut middle = stream.alloc(100)?;
    let hold = Hold::new(&stream)?;
    stream.copy(&mut middle, &read)?;
    stream.copy(&mut written, &middle)?;
    cx.pause();
    read.as_mut_slice().fails_with(ErrorKind::Busy)?;
    written.as_slice().fails_with(ErrorKind::Busy)?;
    hold.release();
    stream.synchronize()?;
    read.as_mut_slice()?.fill(0);
    expect_same(written.as_slice()?, &values)
}

fn later_work_keeps_no_pinned_memory_busy(cx: &Context) -> Verdict {
    let (stream, values) = (cx.stream()?, cx.random::<u32>(100));
    let mut pinned = cx.device().pinned(100)?;
    stream.copy(&mut pinned, &stream.upload(&values)?)?;
    let copied = stream.record()?;
    let _hold = Hold::new(&stream)?;
    copied.synchronize()?;
    expect_same(pinned.as_slice()?, &values)
}

fn the_host_and_a_running_kernel_see_each_other(cx: &Context) -> Verdict {
    let (stream, kernel, rounds) = (cx.stream()?, PROBES.kernel(cx.device(), "answer")?, 20u64);
    let words = HostWords::new(cx.device(), 2)?;
    // SAFETY: the kernel uses two words, and its waits are bounded.
    unsafe { stream.launch(&kernel, Launch::new(1, 1), &[&words, &rounds, &Waits]) }?;
    for round in 1..=rounds {
        words.store(0, round);
        cx.platform()
            .wait_for(&"a kernel's answer", TIMEOUT, || Ok((words.load(1) == round).then_some(())))?;
    }
    Ok(stream.synchronize()?)
}

fn existing_host_memory_can_be_pinned(cx: &Context) -> Verdict {
    const BYTES: usize = 1 << 16;
    #[repr(align(65536))]
    struct Pages([u8; BYTES]);

    let (stream, values) = (cx.stream()?, cx.random::<u8>(BYTES));
    let (buffer, backend, device) = (stream.upload(&values)?, cx.platform().backend(), cx.device().ordinal());
    // Leaked if the case stops early, as work may then still use it.
    let pages = NonNull::from(Box::leak(Box::new(Pages([0; BYTES]))));
    // SAFETY: these are whole pages, which are freed only after they are unpinned.
    let pinned = unsafe { backend.pin(device, pages.cast(), BYTES) }?;
    // SAFETY: both ranges have this size, and are kept until the stream is done.
    stream.submit("copy", Usage::new().touch(buffer.view()), |backend, raw| unsafe {
        backend.copy(raw, pinned.address, buffer.view().address(), BYTES, Direction::DeviceToHost)
    })?;
    stream.synchronize()?;
    // SAFETY: the copy is done, and the pages came from a box.
    let pages = unsafe { backend.unpin(device, pinned).map(|()| Box::from_raw(pages.as_ptr())) }?;
    expect_same(&pages.0, &values)
}
