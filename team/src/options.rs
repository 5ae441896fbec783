//! How to form a team.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use symgpu_hal::{DEFAULT_TIMEOUT, Device, Error, ErrorKind, Platform, Result};

use crate::member::this_machine;

/// The most ranks of a team on one machine.
pub const MAX_RANKS: usize = 64;

/// How to form a team: with [`threads`](Self::threads), [`from_env`](Self::from_env), [`join`](Self::join) or one
/// of its kin. Teams that are split off inherit the options.
///
/// ```
/// # use std::time::Duration;
/// # use symgpu_team::TeamOptions;
/// # let platform = symgpu_mock::Mock::new().devices(2).platform()?;
/// let options = TeamOptions::new().devices([1]).timeout(Duration::from_secs(30));
/// assert_eq!(options.threads(&platform, 2, |team| Ok(team.device().ordinal()))?, [1, 1]);
/// # Ok::<(), symgpu_hal::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TeamOptions {
    pub(crate) timeout: Duration,
    devices: Option<Vec<usize>>,
    pub(crate) checked: bool,
    pub(crate) stream_waits: bool,
    pub(crate) engine: Engine,
    machine: Option<String>,
    transport: NodeTransport,
}

impl Default for TeamOptions {
    fn default() -> Self {
        Self {
            timeout: DEFAULT_TIMEOUT,
            devices: None,
            checked: false,
            stream_waits: false,
            engine: Engine::Auto,
            machine: None,
            transport: NodeTransport::Auto,
        }
    }
}

impl TeamOptions {
    /// [`DEFAULT_TIMEOUT`], and a machine's rank r on device r modulo their count.
    ///
    /// For a process that a launcher has started, r is its local rank in the job, whichever team it joins.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how long one wait may take, on the host, on a stream or in a kernel. Joining is such a wait.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Places a machine's rank r on entry r of `ordinals`, modulo their count. A process that names one device gets it.
    #[must_use]
    pub fn devices(mut self, ordinals: impl IntoIterator<Item = usize>) -> Self {
        self.devices = Some(ordinals.into_iter().collect());
        self
    }

    /// In a team that spans machines over a [`Transport`](crate::Transport), makes every rank compare each collective's
    /// arguments with every other first. Ranks that disagree then get a `Mismatch` where they might have timed out.
    ///
    /// It is on if any rank asks, and always on the mock. The ranks of one machine compare their arguments anyway.
    #[must_use]
    pub fn checked(mut self, checked: bool) -> Self {
        self.checked = checked;
        self
    }

    /// Waits through stream operations even where kernels could spin. It is on if any rank asks.
    #[must_use]
    pub fn stream_waits(mut self, forced: bool) -> Self {
        self.stream_waits = forced;
        self
    }

    /// Chooses how the ranks of one machine reach each other's memory. One rank's choice holds for all.
    ///
    /// [`NodeTransport::Auto`] follows the variable `SYMGPU_TRANSPORT` where that is set.
    #[must_use]
    pub fn transport(mut self, transport: NodeTransport) -> Self {
        self.transport = transport;
        self
    }

    /// Chooses what moves data between machines, if the team spans several. All ranks choose the same.
    #[must_use]
    pub fn engine(mut self, engine: Engine) -> Self {
        self.engine = engine;
        self
    }

    /// Makes this rank count as being on a machine of this name, apart from ranks that give another.
    ///
    /// That tests a program for several machines on one. The default is the variable `SYMGPU_MACHINE`.
    #[must_use]
    pub fn machine(mut self, name: impl Into<String>) -> Self {
        self.machine = Some(name.into());
        self
    }

    pub(crate) fn wanted_transport(&self) -> Result<NodeTransport> {
        match std::env::var_os("SYMGPU_TRANSPORT").filter(|name| !name.is_empty()) {
            Some(name) if self.transport == NodeTransport::Auto => name
                .to_string_lossy()
                .parse()
                .map_err(|error: Error| Error::invalid(format!("SYMGPU_TRANSPORT: {}", error.cause()))),
            _ => Ok(self.transport),
        }
    }

    pub(crate) fn machine_name(&self) -> Result<String> {
        match self.machine.clone().or_else(|| std::env::var("SYMGPU_MACHINE").ok()) {
            Some(name) => Ok(format!("{} on {}", &name[..name.floor_char_boundary(200)], this_machine()?)),
            None => this_machine(),
        }
    }

    /// `rank` counts among the team's ranks on this machine, and `local_rank` among all of the job's processes there.
    pub(crate) fn place(
        &self,
        platform: &Platform,
        rank: usize,
        local_rank: Option<usize>,
    ) -> Result<Device> {
        match self.devices.as_deref() {
            None => platform.device(local_rank.unwrap_or(rank) % platform.device_count().max(1)),
            Some([]) => Err(Error::invalid("the list of devices is empty; name at least one")),
            Some(ordinals) => platform.device(ordinals[rank % ordinals.len()]),
        }
    }
}

/// Refuses a place that no team has.
pub(crate) fn require_rank_in(rank: usize, size: usize, most: usize) -> Result<()> {
    if size > most {
        let cause = format!("{size} ranks are too many for one machine, which holds at most {MAX_RANKS}");
        return Err(Error::new(ErrorKind::LimitExceeded, cause));
    }
    match size {
        0 => Err(Error::invalid("a team needs at least one rank")),
        _ if rank >= size => {
            Err(Error::invalid(format!("there is no rank {rank} in a team of {size}; ranks count from 0")))
        }
        _ => Ok(()),
    }
}

/// What moves the data of a team between machines. See [`TeamOptions::engine`](crate::TeamOptions::engine).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Engine {
    /// The vendor's where it works on all ranks, and otherwise the transport.
    #[default]
    Auto,
    /// The collective library of the devices' vendor.
    Vendor,
    /// The [`Transport`](crate::Transport) that the team was joined over, through pinned memory.
    Transport,
}

/// How the ranks of one machine reach each other's symmetric memory. See [`Team::transport`](crate::Team::transport).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum NodeTransport {
    /// Peer access where every pair of devices has it and it passes a test, and otherwise host memory.
    #[default]
    Auto,
    /// The heap is in device memory, which peers map.
    Peer,
    /// The heap is in pinned host memory, which all ranks share.
    Host,
}

impl fmt::Display for NodeTransport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Peer => "peer",
            Self::Host => "host",
        })
    }
}

impl FromStr for NodeTransport {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let mut all = [Self::Auto, Self::Peer, Self::Host].into_iter();
        all.find(|transport| transport.to_string().eq_ignore_ascii_case(name.trim()))
            .ok_or_else(|| Error::invalid(format!("{name:?} is no transport; use auto, peer or host")))
    }
}
