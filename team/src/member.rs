//! Who is in a team, and where.

use std::io;
use std::sync::OnceLock;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use symgpu_hal::{Device, Result, Uuid};

use crate::errors::system;
use crate::id::TeamId;
use crate::os::syscall;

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
pub(crate) fn this_machine() -> Result<String> {
    // Without /proc all ranks lack these alike. Any other error would make one rank seem to be on another machine.
    let read = |read: &dyn Fn() -> io::Result<String>| match syscall(|| {
        read().map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
    }) {
        Err(Errno::NOENT | Errno::ACCESS | Errno::PERM) => Ok(String::new()),
        other => other.map_err(|errno| system("read this machine's identity from /proc", errno)),
    };
    let boot = read(&|| std::fs::read_to_string("/proc/sys/kernel/random/boot_id"))?;
    let network = read(&|| Ok(std::fs::read_link("/proc/thread-self/ns/net")?.display().to_string()))?;
    let host = rustix::system::uname();
    Ok(format!("{} ({} {network})", host.nodename().to_string_lossy(), boot.trim()))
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

    pub fn process_count(&self) -> usize {
        let is_first = |(rank, member): &(usize, &Member)| {
            !self.members[..*rank].iter().any(|other| other.shares_process(member))
        };
        self.members.iter().enumerate().filter(is_first).count()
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
