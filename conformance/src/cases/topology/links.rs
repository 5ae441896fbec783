//! Links, and the copies that cross them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use symgpu_hal::raw::{Backend, CopyEnd, Layer, Layered, Ordinal, RawStream};

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(1, links_are_consistent),
        on_device!(2, either_device_copies_both_kinds_of_memory),
        on_device!(3, copies_survive_peer_access_that_loses_data),
        on_device!(4, waiting_copies_hold_up_no_other),
    ]
}

fn links_are_consistent(cx: &Context) -> Verdict {
    let (platform, own) = (cx.platform(), cx.device().ordinal());
    for peer in 0..platform.device_count() {
        let link = platform.link(own, peer)?;
        assert_eq!(link == Link::SAME, peer == own, "the link to device {peer} is {link:?}");
        assert_eq!(link.kind == LinkKind::Same, peer == own);
        assert!(link.peer_access || !link.native_atomics);
        assert_eq!(link.native_atomics, platform.backend().can_access_peer(own, peer)?);
        assert_eq!(link, platform.link(own, peer)?);
    }
    platform.link(own, platform.device_count()).fails_with(ErrorKind::InvalidArgument).map(drop)
}

fn either_device_copies_both_kinds_of_memory(cx: &Context) -> Verdict {
    let streams = [cx.stream()?, cx.stream_on(&cx.other_device()?)?];
    let (values, ordinals) =
        (cx.random::<u8>(5001), streams.each_ref().map(|stream| stream.device().ordinal()));
    let options = cx.team_options().devices(ordinals);
    let mut symmetric = options.threads(cx.platform(), 2, |team| team.zeros::<u8>(values.len()))?;
    let [near, far] = &mut symmetric[..] else { unreachable!("the team has two ranks") };
    for copier in &streams {
        let (source, mut target) = (streams[1].upload(&values)?, streams[0].zeros(values.len())?);
        streams[0].fill(near, 0)?;
        streams[1].fill(far, 0)?;
        streams.iter().try_for_each(Stream::synchronize)?;
        copier.copy(near, &source)?;
        copier.copy(far, near)?;
        copier.copy(&mut target, far)?;
        copier.synchronize()?;
        expect_same(&streams[0].download(&target)?, &values)?;
    }
    Ok(())
}

/// Reports peer access for copies, and drops them while it is on.
struct LossyCopies(Platform, AtomicBool);

// SAFETY: a copy that is dropped touches no memory, and every other call is passed on.
unsafe impl Layer for LossyCopies {
    fn inner(&self) -> &dyn Backend {
        self.0.backend()
    }

    fn set_direct_copies(&self, _: Ordinal, _: Ordinal, enabled: bool) -> Result<bool> {
        self.1.store(enabled, Ordering::SeqCst);
        Ok(enabled)
    }

    unsafe fn copy_across_devices(
        &self,
        stream: RawStream,
        to: CopyEnd,
        from: CopyEnd,
        bytes: usize,
    ) -> Result<()> {
        match self.1.load(Ordering::SeqCst) {
            true => Ok(()),
            // SAFETY: the caller's promise.
            false => unsafe { self.inner().copy_across_devices(stream, to, from, bytes) },
        }
    }
}

fn copies_survive_peer_access_that_loses_data(cx: &Context) -> Verdict {
    let platform =
        Platform::new(Arc::new(Layered(LossyCopies(cx.platform().clone(), AtomicBool::new(false)))));
    let here = cx.stream_on(&platform.device(cx.device().ordinal())?)?;
    let there = cx.stream_on(&platform.device(cx.other_device()?.ordinal())?)?;
    let values = cx.random::<u32>(1000);
    let mut target = there.zeros(values.len())?;
    there.synchronize()?;
    here.copy(&mut target, &here.upload(&values)?)?;
    here.synchronize()?;
    expect_same(&there.download(&target)?, &values)?;
    drop((target, here, there));
    Ok(platform.settle(TIMEOUT)?)
}

/// A device has a few copy engines for each direction, which the held copies would all occupy.
fn waiting_copies_hold_up_no_other(cx: &Context) -> Verdict {
    let (free, len) = (cx.stream()?, cx.scale(1000, 1 << 20));
    let (values, count) = (cx.random::<u32>(len), (cx.device().info().hardware_queues as usize / 2).min(4));
    let prepare = |_| {
        let stream = cx.stream()?;
        let buffer = stream.upload(&values)?;
        stream.synchronize()?;
        Ok((stream, buffer, cx.device().pinned::<u32>(len)?))
    };
    let mut held = (0..count).map(prepare).collect::<Result<Vec<_>>>()?;
    let holds = held.iter().map(|(stream, ..)| Hold::new(stream)).collect::<Result<Vec<_>>>()?;
    for (stream, buffer, pinned) in &mut held {
        stream.copy(pinned, buffer)?;
        stream.copy(buffer, pinned)?;
    }
    expect_same(&free.download(&free.upload(&values)?)?, &values)?;
    drop(holds);
    held.iter().try_for_each(|(stream, buffer, _)| expect_same(&stream.download(buffer)?, &values))
}
