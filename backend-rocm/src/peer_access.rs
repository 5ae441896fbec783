//! Links between devices, and enabling peer access over them.

use std::collections::HashSet;

use symgpu_driver::written;
use symgpu_hal::Result;
use symgpu_hal::raw::{Link, LinkKind, Ordinal};

use crate::Rocm;
use crate::status::PEER_ALREADY_ENABLED;

// `hsa_amd_link_info_type_t`.
const PCIE: u32 = 2;
const XGMI: u32 = 4;

/// Sets of pairs of a device and its peer.
#[derive(Default)]
pub(crate) struct Peers {
    /// Access is enabled. It is never taken back, as heaps may rely on it.
    enabled: HashSet<(Ordinal, Ordinal)>,
    /// The copy kernel may use that access.
    pub(crate) direct_copies: HashSet<(Ordinal, Ordinal)>,
}

impl Rocm {
    pub(crate) fn visible_link(&self, device: Ordinal, peer: Ordinal) -> Result<Link> {
        let (from, to) = (self.handle(device)?, self.handle(peer)?);
        if from == to {
            return Ok(Link::SAME);
        }
        // SAFETY: the calls only write their results.
        let (access, kind) = unsafe {
            let access = written(|can| self.api.hipDeviceCanAccessPeer(can, from, to))? != 0;
            (access, written(|kind| self.api.hipExtGetLinkTypeAndHopCount(from, to, kind, &mut 0)))
        };
        let kind = match kind {
            Ok(XGMI) => LinkKind::Xgmi,
            Ok(PCIE) => LinkKind::Pcie,
            _ => LinkKind::Unknown,
        };
        // `hipDevP2PAttrNativeAtomicSupported` returns the link's type. PCIe has only add, swap and compare-and-swap.
        Ok(Link::new(kind, access, kind == LinkKind::Xgmi))
    }

    pub(crate) fn enable_peer_access(&self, device: Ordinal, peer: Ordinal) -> Result<()> {
        let enabled = &mut self.peers.lock().enabled;
        if device != peer && !enabled.contains(&(device, peer)) {
            let _current = self.enter_relaxed(device)?;
            // SAFETY: the peer exists.
            match unsafe { self.api.hipDeviceEnablePeerAccess(self.handle(peer)?, 0) } {
                Err(error) if error.vendor_code() != Some(PEER_ALREADY_ENABLED) => return Err(error),
                _ => enabled.insert((device, peer)),
            };
        }
        Ok(())
    }
}
