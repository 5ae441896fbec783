//! How two devices of one machine are connected.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The interconnect between two devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LinkKind {
    /// Both ends are the same device.
    Same,
    /// NVIDIA's NVLink, direct or through an NVSwitch.
    NvLink,
    /// AMD's Infinity Fabric.
    Xgmi,
    /// PCI Express, possibly through the CPU.
    Pcie,
    /// The backend cannot tell.
    Unknown,
}

/// What one device can do with the memory of another, as the driver reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Link {
    /// The interconnect.
    pub kind: LinkKind,
    /// Whether kernels can load from and store to the peer's memory.
    pub peer_access: bool,
    /// Whether their atomic instructions on that memory are atomic against those of every other device.
    pub native_atomics: bool,
}

impl Link {
    /// The link from a device to itself.
    pub const SAME: Self = Self::new(LinkKind::Same, true, true);

    /// Describes a link. Atomics count only where there is peer access.
    pub const fn new(kind: LinkKind, peer_access: bool, native_atomics: bool) -> Self {
        Self { kind, peer_access, native_atomics: peer_access && native_atomics }
    }
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Same => "self",
            Self::NvLink => "NVLink",
            Self::Xgmi => "xGMI",
            Self::Pcie => "PCIe",
            Self::Unknown => "unknown",
        })
    }
}
