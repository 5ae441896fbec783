//! Choosing between hardware rings and the proxy.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use symgpu_hal::raw::{Backend, Layer, Layered, Ordinal, RawDmaRing, Uuid};

use super::{neighbours, table};
use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_team!(11, hardware_rings_come_only_when_asked_for),
        Case::on_device(11, "a_ring_that_is_refused_moves_all_ranks_to_the_proxy", |cx| {
            falls_back(cx, false)
        }),
        Case::on_device(11, "a_silent_engine_moves_all_ranks_to_the_proxy", |cx| falls_back(cx, true)),
    ]
}

fn hardware_rings_come_only_when_asked_for(_: &Context, team: Team) -> Verdict {
    assert!(matches!(table(&team, DmaOptions::new())?.mode(), DmaMode::Proxy { .. }));
    let asked = DmaOptions::new().hardware_rings(true);
    assert_eq!(table(&team, asked.clone().host_only(true))?.mode(), &DmaMode::HostOnly);
    let mode = table(&team, asked)?.mode().clone();
    assert!(team.has_native_atomics() || mode != DmaMode::HardwareRings);
    let modes = team.all_gather_bytes(format!("{mode:?}").as_bytes())?;
    assert!(modes.iter().all(|other| *other == modes[0]));
    Ok(())
}

/// Spoils the third ring that is asked for, and counts the live ones.
struct OneBadRing {
    platform: Platform,
    is_silent: bool,
    asked: AtomicUsize,
    live: Arc<AtomicUsize>,
}

// SAFETY: what should start the silent ring's engine goes to the ring's own last word.
#[allow(unsafe_op_in_unsafe_fn, reason = "it passes its caller's promise on")]
unsafe impl Layer for OneBadRing {
    fn inner(&self) -> &dyn Backend {
        self.platform.backend()
    }

    fn create_dma_ring(&self, device: Ordinal, peer: Uuid, bytes: usize) -> Result<RawDmaRing> {
        let is_bad = self.asked.fetch_add(1, SeqCst) == 2;
        if is_bad && !self.is_silent {
            return Err(Error::new(ErrorKind::LimitExceeded, "the ring was made to fail"));
        }
        let ring = self.inner().create_dma_ring(device, peer, bytes)?;
        self.live.fetch_add(1, SeqCst);
        let last_word = ring.packets + bytes as u64 - 8;
        Ok(if is_bad { RawDmaRing { write_pointer: last_word, doorbell: last_word, ..ring } } else { ring })
    }

    unsafe fn destroy_dma_ring(&self, ring: RawDmaRing) -> Result<()> {
        self.live.fetch_sub(1, SeqCst);
        self.inner().destroy_dma_ring(ring)
    }
}

fn falls_back(cx: &Context, is_silent: bool) -> Verdict {
    let options = DmaOptions::new().hardware_rings(true);
    let mode_of = |team: &Team| Ok(table(team, options.clone())?.mode().clone());
    for mode in cx.team_options().threads(cx.platform(), 2, |team| Ok::<Verdict<_>, _>(mode_of(&team)))? {
        if let DmaMode::Proxy { reason, .. } = mode? {
            return skip(reason);
        }
    }
    let live = Arc::new(AtomicUsize::new(0));
    let layer =
        OneBadRing { platform: cx.platform().clone(), is_silent, asked: 0.into(), live: live.clone() };
    let platform = Platform::new(Arc::new(Layered(layer)));
    let rank = |team: &Team| -> Verdict {
        let (queues, inbox) = (table(team, options.clone())?, team.zeros::<u8>(500)?);
        let words = if is_silent { "failed a test copy" } else { "the ring was made to fail" };
        let mode = queues.mode();
        assert!(matches!(mode, DmaMode::Proxy { reason, .. } if reason.contains(words)), "{mode:?}");
        assert_eq!(live.load(SeqCst), 0);
        let (stream, (next, previous)) = (cx.stream_on(team.device())?, neighbours(team));
        let kernel = test_kernels!("dma").kernel(team.device(), "put_unflushed")?;
        let outbox = stream.upload(&cx.random_for::<u8>(team.rank() as u64, 500))?;
        let arguments: [&dyn Argument; 5] = [&queues, &inbox.symmetric(), &outbox, &500u64, &(next as u32)];
        // SAFETY: the kernel puts the outbox into the next rank's inbox.
        unsafe { stream.launch(&kernel, Launch::new(1, 1), &arguments) }?;
        stream.synchronize()?;
        queues.flush()?;
        team.host_barrier()?;
        expect_same(&stream.download(&inbox)?, &cx.random_for(previous as u64, 500))
    };
    cx.team_options().threads(&platform, 2, |team| Ok(rank(&team)))?.into_iter().collect()
}
