//! The cases of `docs/contract/device.md`.

mod misuse;

use std::collections::HashSet;
use std::sync::Arc;

use super::kernel::probes::{PROBES, Step};
use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    let own = vec![
        on_device!(1, the_description_is_consistent),
        on_device!(1, devices_have_distinct_lasting_identities),
        on_device!(2, a_missing_device_is_refused),
        on_device!(3, resources_move_between_threads),
        on_device!(3, threads_share_a_device_and_a_stream),
        on_device!(4, two_backends_cannot_be_mixed),
        on_device!(5, copies_cross_devices),
        on_device!(5, other_work_stays_on_its_device),
        on_device!(6, a_fault_is_reported_and_sticks).destructive(),
        on_device!(6, no_work_runs_after_a_fault).destructive(),
        on_device!(7, the_clock_runs_and_waits_end).expects_timeouts(),
    ];
    [own, misuse::cases()].concat()
}

fn the_description_is_consistent(cx: &Context) -> Verdict {
    let (platform, info) = (cx.platform(), cx.device().info());
    assert!(!platform.name().is_empty() && !platform.version().is_empty() && !info.name.is_empty());
    assert!(info.multiprocessors > 0 && info.hardware_queues > 0 && info.warp_size.is_power_of_two());
    assert!((info.warp_size..=info.max_threads_per_multiprocessor).contains(&info.max_threads_per_block));
    assert!(!info.max_block.contains(&0) && !info.max_grid.contains(&0));
    assert!((1..=info.total_memory).contains(&cx.device().free_memory()?));
    assert!(platform.backend().can_access_peer(cx.device().ordinal(), cx.device().ordinal())?);
    Ok(())
}

fn devices_have_distinct_lasting_identities(cx: &Context) -> Verdict {
    let (platform, mut seen) = (cx.platform(), HashSet::new());
    for ordinal in 0..platform.device_count() {
        let uuid = platform.backend().device_info(ordinal)?.uuid;
        assert!(seen.insert(uuid), "two devices are both {uuid}");
        assert_eq!(platform.backend().device_info(ordinal)?.uuid, uuid);
    }
    assert_eq!(cx.device(), &platform.device(cx.device().ordinal())?);
    Ok(())
}

fn a_missing_device_is_refused(cx: &Context) -> Verdict {
    let count = cx.platform().device_count();
    for ordinal in [count, usize::MAX] {
        let error = cx.platform().device(ordinal).fails_with(ErrorKind::InvalidArgument)?;
        error.mentions(&[&ordinal.to_string(), &count.to_string()])?;
    }
    Ok(())
}

fn resources_move_between_threads(cx: &Context) -> Verdict {
    let (device, values) = (cx.device().clone(), cx.random::<u32>(1000));
    let expected = values.clone();
    let made = Task::spawn(cx.platform(), move || {
        let _from_the_driver = Uncached::enter();
        let stream = device.stream()?;
        Ok((stream.upload(&values)?, device.pinned::<u32>(values.len())?, stream.record()?, stream))
    });
    let (buffer, mut pinned, event, stream) = made?.join()?;
    let used = Task::spawn(cx.platform(), move || {
        event.synchronize()?;
        stream.copy(&mut pinned, &buffer)?;
        stream.synchronize()?;
        Ok(pinned.as_slice()?.to_vec())
    });
    expect_same(&used?.join()?, &expected)
}

fn threads_share_a_device_and_a_stream(cx: &Context) -> Verdict {
    let shared = cx.stream()?;
    let start = |thread: usize| {
        let (shared, own, values) = (shared.clone(), cx.stream()?, cx.random::<u32>(500 + thread));
        Task::spawn(cx.platform(), move || {
            (0..20).try_for_each(|round| {
                let buffer = shared.upload(&values[round..])?;
                own.wait(&shared.record()?)?;
                expect_same(&own.download(&buffer)?, &values[round..])
            })
        })
    };
    (0..4).map(start).collect::<Verdict<Vec<_>>>()?.into_iter().try_for_each(Task::join)
}

fn two_backends_cannot_be_mixed(cx: &Context) -> Verdict {
    struct Another(Platform);
    // SAFETY: it changes no call.
    unsafe impl raw::Layer for Another {
        fn inner(&self) -> &dyn raw::Backend {
            self.0.backend()
        }
    }
    let another = Platform::new(Arc::new(raw::Layered(Another(cx.platform().clone()))));
    let (ours, theirs) = (cx.stream()?, cx.stream_on(&another.device(cx.device().ordinal())?)?);
    let (mut own, mut foreign) = (ours.upload(&[1u32; 8])?, theirs.upload(&[2u32; 8])?);
    let refusals = [
        ours.copy(&mut own, &foreign),
        ours.copy(&mut foreign, &own),
        ours.fill(&mut foreign, 3),
        ours.write(&mut foreign, &[3; 8]),
        ours.download(&foreign).map(drop),
        ours.wait(&theirs.record()?),
    ];
    for refusal in refusals {
        refusal.fails_with(ErrorKind::InvalidArgument)?.mentions(&["two backends"])?;
    }
    expect_same(&[ours.download(&own)?, theirs.download(&foreign)?].concat(), &[[1; 8], [2; 8]].concat())?;
    drop((foreign, theirs));
    Ok(another.settle(TIMEOUT)?)
}

fn copies_cross_devices(cx: &Context) -> Verdict {
    let (here, there, values) = (cx.stream()?, cx.stream_on(&cx.other_device()?)?, cx.random::<u8>(70_001));
    let (source, mut back) = (here.upload(&values)?, cx.device().alloc(values.len())?);
    let (mut pushed, mut pinned) =
        (there.device().alloc(values.len())?, there.device().pinned(values.len())?);
    here.copy(&mut pushed, &source)?;
    here.copy(&mut back, &pushed)?;
    here.copy(&mut pinned, &back)?;
    here.synchronize()?;
    expect_same(&there.download(&pushed)?, &values)?;
    expect_same(pinned.as_slice()?, &values)
}

fn other_work_stays_on_its_device(cx: &Context) -> Verdict {
    let (here, there) = (cx.stream()?, cx.stream_on(&cx.other_device()?)?);
    let (mut near, mut far) = (here.upload(&[1u32; 8])?, there.upload(&[1u32; 8])?);
    here.fill(&mut far, 0).fails_with(ErrorKind::InvalidArgument)?.mentions(&["device"])?;
    Step::load(here.device())?.queue(&here, &mut far, 1).fails_with(ErrorKind::InvalidArgument)?;
    Step::load(there.device())?.queue(&here, &mut near, 1).fails_with(ErrorKind::InvalidArgument)?;
    here.replay(&there.capture(|there| there.fill(&mut far, 0))?).fails_with(ErrorKind::InvalidArgument)?;
    expect_same(&[here.download(&near)?, there.download(&far)?].concat(), &[1; 16])
}

fn queue_fault(stream: &Stream, store_at: &Kernel) -> Result<()> {
    // SAFETY: no memory lies at this address, so the kernel faults and changes nothing.
    unsafe { stream.launch(store_at, Launch::new(1, 1), &[&8u64]) }
}

fn a_fault_is_reported_and_sticks(cx: &Context) -> Verdict {
    let (stream, other, kernel) = (cx.stream()?, cx.stream()?, PROBES.kernel(cx.device(), "store_at")?);
    let buffer = other.upload(&[7u32; 8])?;
    other.synchronize()?;
    queue_fault(&stream, &kernel)?;
    stream.synchronize().fails_with(ErrorKind::DeviceLost)?.mentions(&["Stream::synchronize"])?;
    stream.synchronize().fails_with(ErrorKind::DeviceLost)?;
    other.download(&buffer).fails_with(ErrorKind::DeviceLost)?;
    drop((stream, other, kernel, buffer));
    Ok(cx.platform().settle(TIMEOUT)?)
}

fn no_work_runs_after_a_fault(cx: &Context) -> Verdict {
    let (stream, kernel) = (cx.stream()?, PROBES.kernel(cx.device(), "store_at")?);
    let (source, mut pinned) = (stream.upload(&[7u32; 8])?, cx.device().pinned_from(&[1u32; 8])?);
    let hold = Hold::new(&stream)?;
    queue_fault(&stream, &kernel)?;
    stream.copy(&mut pinned, &source)?;
    let end = stream.record()?;
    hold.release();
    end.synchronize().fails_with(ErrorKind::DeviceLost)?;
    cx.pause();
    expect_same(pinned.as_slice()?, &[1; 8])
}

fn the_clock_runs_and_waits_end(cx: &Context) -> Verdict {
    let (platform, span) = (cx.platform(), Duration::from_millis(10));
    let start = platform.now();
    platform.sleep(span);
    assert!(platform.now() >= start + span, "a sleep ended early");
    let error = platform.wait_for(&"nothing", span, || Ok(None::<()>)).expect_err("nothing ends this wait");
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert!(platform.now() >= start + 2 * span, "a wait gave up early");
    expect_same(&[platform.wait_for(&"what is there", Duration::ZERO, || Ok(Some(7)))?], &[7])
}
