//! Copies that involve another device than the stream's.
//!
//! Some machines report peer access and then lose the data, for example behind an IOMMU. So the first copy between
//! two devices tests it, and without working peer access the driver copies through the host.

use std::collections::HashSet;
use std::time::Duration;

use parking_lot::Mutex;
use symgpu_base::error::{ErrorKind, Result};

use crate::device::Device;
use crate::lifetime::Place;
use crate::raw::{CopyEnd, Ordinal};
use crate::stream::queue::{Stream, StreamOptions};
use crate::submit::Usage;
use crate::view::{AsView, View};

const TEST_TIMEOUT: Duration = Duration::from_secs(10);

/// The peers for which a device has decided whether to copy directly.
#[derive(Default)]
struct DecidedPeers(Mutex<HashSet<Ordinal>>);

fn end_of(view: View<'_, u8>) -> CopyEnd {
    let device = if let Place::Device(device) = view.allocation().place { Some(device) } else { None };
    CopyEnd { address: view.address(), device }
}

impl Stream {
    /// The destination and the source, if there is something to copy and either belongs to another device.
    #[inline]
    pub(crate) fn ends_across_devices(&self, to: View<'_, u8>, from: View<'_, u8>) -> Option<[CopyEnd; 2]> {
        let (ends, own) = ([end_of(to), end_of(from)], self.device().ordinal());
        let is_foreign = |end: &CopyEnd| end.device.is_some_and(|device| device != own);
        (ends.iter().any(is_foreign) && !to.is_empty()).then_some(ends)
    }

    /// `usage` keeps both ranges, which are apart and hold `bytes` each.
    pub(crate) fn copy_across_devices(
        &self,
        usage: &Usage<'_>,
        ends: [CopyEnd; 2],
        bytes: usize,
    ) -> Result<()> {
        let peers = ends.iter().filter_map(|end| end.device).filter(|&peer| peer != self.device().ordinal());
        peers.into_iter().try_for_each(|peer| decide_on_direct_copies(self.device(), peer))?;
        self.enqueue_across_devices(usage, ends, bytes)
    }

    fn enqueue_across_devices(
        &self,
        usage: &Usage<'_>,
        [to, from]: [CopyEnd; 2],
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the ranges are in bounds and apart, and `usage` keeps them.
        self.enqueue(usage, |backend, stream| unsafe { backend.copy_across_devices(stream, to, from, bytes) })
    }
}

fn decide_on_direct_copies(device: &Device, peer: Ordinal) -> Result<()> {
    let (backend, decided) = (device.platform().backend(), device.extension::<DecidedPeers>());
    // Held during the test, so that no other thread copies over an untested link.
    let mut decided = decided.0.lock();
    if decided.contains(&peer) {
        return Ok(());
    }
    if backend.set_direct_copies(device.ordinal(), peer, true)? {
        let outcome = data_survives(device, peer);
        if outcome != Ok(true) {
            tracing::warn!(
                ?device,
                peer,
                ?outcome,
                "peer access failed its test, so copies go through the host"
            );
            backend.set_direct_copies(device.ordinal(), peer, false)?;
        }
        // A test that could not run, as inside a `NoGrowth` scope, is repeated at the next copy.
        if outcome.is_err_and(|error| error.kind() != ErrorKind::Timeout) {
            return Ok(());
        }
    }
    decided.insert(peer);
    Ok(())
}

/// Writes to the peer and reads from it, and has each device check what it received.
fn data_survives(device: &Device, peer: Ordinal) -> Result<bool> {
    let stream_on = |device: &Device| device.stream_with(StreamOptions::new().timeout(TEST_TIMEOUT));
    let (near, far) = (stream_on(device)?, stream_on(&device.platform().device(peer)?)?);
    let copy = |writer: &Stream, reader: &Stream, salt: u8| {
        let pattern: Vec<u8> = (0..=u8::MAX).map(|byte| byte ^ salt).collect();
        let (from, to) = (writer.upload(&pattern)?, reader.zeros::<u8>(pattern.len())?);
        writer.synchronize().and(reader.synchronize())?;
        let (to_view, from_view, mut usage) = (to.view(), from.view(), Usage::new());
        usage.touch(to_view).touch(from_view).cross_devices();
        near.enqueue_across_devices(&usage, [end_of(to_view), end_of(from_view)], pattern.len())?;
        near.synchronize()?;
        reader.download(&to).map(|received| received == pattern)
    };
    Ok(copy(&near, &far, 0x5a)? && copy(&far, &near, 0xc3)?)
}
