//! How the simulated devices are connected.

use std::str::FromStr;

use symgpu_hal::raw::{Link, LinkKind, Ordinal};
use symgpu_hal::{Error, Result};

use crate::findings::MemoryErrorKind;
use crate::memory::{Backing, Kind, Violation};

const VARIABLE: &str = "SYMGPU_TOPOLOGY";

/// The kind of machine that the mock simulates. See [`Mock::topology`](crate::Mock::topology).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Topology {
    /// `nvswitch`: every pair has peer access and native atomics, and there is hardware multicast.
    #[default]
    NvSwitch,
    /// `pcie`: peer access without native atomics, as between L40S or A100 PCIe GPUs.
    Pcie,
    /// `pcie-no-p2p`: no peer access, as between GeForce GPUs.
    PcieWithoutPeerAccess,
    /// `mixed`: NVLink bridges join devices 0 and 1, 2 and 3, and so on. Each group of four has peer access over
    /// PCIe, and there is none between groups.
    Mixed,
}

impl Topology {
    /// The topology that `SYMGPU_TOPOLOGY` names, or the default.
    pub(crate) fn from_environment() -> Result<Self> {
        match std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) {
            Some(name) => name.to_string_lossy().parse(),
            None => Ok(Self::default()),
        }
    }

    pub(crate) fn link(self, device: Ordinal, peer: Ordinal) -> Link {
        let (nvlink, pcie) =
            (Link::new(LinkKind::NvLink, true, true), |access| Link::new(LinkKind::Pcie, access, false));
        match self {
            _ if device == peer => Link::SAME,
            Self::NvSwitch => nvlink,
            Self::Pcie => pcie(true),
            Self::PcieWithoutPeerAccess => pcie(false),
            Self::Mixed if device / 2 == peer / 2 => nvlink,
            Self::Mixed => pcie(device / 4 == peer / 4),
        }
    }

    /// Refuses an atomic instruction of `device` that hardware would not keep atomic against other devices.
    pub(crate) fn check_atomic(self, device: Ordinal, memory: &Backing) -> Result<(), Box<Violation>> {
        let place = match memory.kind {
            Kind::Segment if !self.link(device, memory.device).native_atomics => "the memory",
            Kind::Pinned if memory.pages.is_borrowed() && memory.device != device => "the shared host memory",
            _ => return Ok(()),
        };
        let message = format!(
            "an atomic instruction of device {device} on {place} of device {} can lose updates, as there are no \
             native atomics between them; use `signal` or the `atomic_` functions of the device header",
            memory.device
        );
        Err(Violation::new(MemoryErrorKind::NonNativeAtomic, message))
    }
}

impl FromStr for Topology {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.trim().to_ascii_lowercase().as_str() {
            "nvswitch" => Ok(Self::NvSwitch),
            "pcie" => Ok(Self::Pcie),
            "pcie-no-p2p" => Ok(Self::PcieWithoutPeerAccess),
            "mixed" => Ok(Self::Mixed),
            _ => Err(Error::invalid(format!(
                "{name:?} is no value for {VARIABLE}; use nvswitch, pcie, pcie-no-p2p or mixed"
            ))),
        }
    }
}
