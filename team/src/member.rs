//! Who is in a team, and where.

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use symgpu_hal::{Device, Result, Uuid};

use crate::id::TeamId;

/// Where a rank runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Member {
    /// Its machine. Ranks with equal names can share memory.
    pub machine: String,
    /// The id of its process.
    pub process: u32,
    /// Its device.
    pub device: Uuid,
    /// Equal for ranks that can pass each other a backend's handles.
    address_space: (TeamId, usize),
    concurrent_processes: bool,
    /// Also the name of its socket while the team forms.
    pub(crate) nonce: TeamId,
}

impl Member {
    pub(crate) fn here(device: &Device, machine: String) -> Result<Self> {
        // Process ids repeat across containers.
        static PROCESS: OnceLock<TeamId> = OnceLock::new();
        let (nonce, fresh) = (TeamId::new()?, TeamId::new()?);
        let backend = std::ptr::from_ref(device.platform().backend()).addr();
        Ok(Self {
            machine,
            process: std::process::id(),
            device: device.info().uuid,
            address_space: (*PROCESS.get_or_init(|| fresh), backend),
            concurrent_processes: device.info().concurrent_processes,
            nonce,
        })
    }

    fn shares_process(&self, other: &Self) -> bool {
        (self.process, self.address_space) == (other.process, other.address_space)
    }

    fn shares_gpu(&self, other: &Self) -> bool {
        self.device == other.device && self.machine == other.machine
    }
}

/// The host name, the boot and the network namespace: abstract sockets reach no further.
pub(crate) fn this_machine() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = std::fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
    let host = rustix::system::uname();
    format!("{} ({} {})", host.nodename().to_string_lossy(), boot.trim(), network.display())
}

/// The members, and what follows from them.
pub(crate) struct Roster {
    pub members: Vec<Member>,
    pub rank: usize,
}

impl Roster {
    /// Names the team. It is the same on all ranks.
    pub fn id(&self) -> TeamId {
        self.members[0].nonce
    }

    pub fn shares_process(&self, rank: usize) -> bool {
        self.members[self.rank].shares_process(&self.members[rank])
    }

    pub fn is_one_process(&self) -> bool {
        (0..self.members.len()).all(|rank| self.shares_process(rank))
    }

    pub fn is_one_device(&self) -> bool {
        self.ranks_on_gpu_of(0) == self.members.len()
    }

    pub fn ranks_on_gpu_of(&self, rank: usize) -> usize {
        self.members.iter().filter(|member| member.shares_gpu(&self.members[rank])).count()
    }

    /// Whether some ranks' kernels take turns on a GPU, so that one that spins holds up its peer.
    pub fn has_time_slices(&self) -> bool {
        self.members.iter().filter(|member| !member.concurrent_processes).any(|member| {
            self.members.iter().any(|other| member.shares_gpu(other) && !member.shares_process(other))
        })
    }
}
