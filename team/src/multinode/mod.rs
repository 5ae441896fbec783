//! Teams that span machines.
//!
//! Such a team is the team of each machine, plus a [`MultiNode`]. Heaps, kernels and the status word stay on their
//! machine. Between machines there are only messages, which a [`Transport`](transport::Transport) or the vendor's engine moves.

pub(crate) mod proxy;
pub(crate) mod transport;
pub(crate) mod vendor;

use bytemuck::{Pod, Zeroable};
use symgpu_hal::extend::{ErrorState, Serial};
use symgpu_hal::{Result, Stream, View};

use crate::control::agreement::Nodes;
use crate::control::health::Health;
use crate::errors::unreadable;
use crate::id::TeamId;
use crate::member::Member;
use crate::multinode::proxy::NetworkProxy;
use crate::multinode::transport::{Channel, WaitLimit};
use crate::multinode::vendor::Vendor;

/// One message of [`Team::exchange`](crate::Team::exchange).
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    /// The other end.
    pub peer: usize,
    /// What is sent, or where it is received.
    pub data: View<'a, u8>,
}

/// What both ends of a message must agree on: the collective, the element type, the reduction, the root, the count
/// and the algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Signature(pub [u64; 6]);

impl Signature {
    const COUNT: u32 = 5;

    /// The first field that differs, numbered as the detail of a kernel's mismatch is.
    fn difference(&self, other: &Self) -> Option<u32> {
        (1..)
            .zip(self.0.iter().zip(&other.0))
            .find(|(_, (ours, theirs))| ours != theirs)
            .map(|(detail, _)| detail)
    }
}

pub(crate) struct MultiNode {
    pub members: Vec<Member>,
    /// The ranks on each machine.
    pub machines: Vec<Vec<usize>>,
    /// The team that was joined, and each rank's number in it.
    pub origin: (TeamId, Vec<usize>),
    pub checked: bool,
    pub engine: String,
    pub hosts: Hosts,
    /// Without it, the proxy serves the streams.
    pub streams: Option<Vendor>,
    /// Messages match by their order, and share the staging memory.
    pub serial: Serial,
}

/// How the hosts of different machines talk.
pub(crate) enum Hosts {
    Transport(Channel, NetworkProxy),
    /// A network of their own, so that their messages never meet those of a stream.
    Vendor(Vendor, Stream),
}

/// The ranks of each machine, in the order of their first ranks.
pub(crate) fn machines_of<'a>(names: impl Iterator<Item = &'a String>) -> Vec<Vec<usize>> {
    let (mut machines, mut numbers) = (Vec::<Vec<_>>::new(), rustc_hash::FxHashMap::default());
    for (rank, name) in names.enumerate() {
        let number = *numbers.entry(name).or_insert(machines.len());
        machines.resize_with(machines.len().max(number + 1), Vec::new);
        machines[number].push(rank);
    }
    machines
}

/// The machine of a rank of the team, and its position there.
pub(crate) fn position_of(machines: &[Vec<usize>], rank: usize) -> (usize, usize) {
    let position = machines
        .iter()
        .enumerate()
        .find_map(|(machine, ranks)| Some((machine, ranks.binary_search(&rank).ok()?)));
    position.unwrap_or_default()
}

impl MultiNode {
    pub fn channel(&self) -> Option<&Channel> {
        match &self.hosts {
            Hosts::Transport(channel, _) => Some(channel),
            Hosts::Vendor(..) => None,
        }
    }
}

impl Nodes for MultiNode {
    fn machines(&self) -> &[Vec<usize>] {
        &self.machines
    }

    fn swap(&self, health: &Health, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        const MOST_BYTES: u64 = 1 << 30;
        let limit = WaitLimit {
            platform: &health.control.platform,
            timeout: health.timeout(),
            interrupt: &|| health.check(),
        };
        let (here, _) = position_of(&self.machines, health.name(0));
        let peers: Vec<_> =
            self.machines.iter().map(|ranks| ranks[0]).filter(|&rank| rank != health.name(0)).collect();
        let swap = |mine: &[u8], from: &[(usize, usize)]| match &self.hosts {
            Hosts::Transport(channel, _) => channel.swap(&limit, mine, &peers, from),
            Hosts::Vendor(vendor, stream) => vendor.swap(&limit, stream, mine, from),
        };
        let lengths =
            swap(&(mine.len() as u64).to_le_bytes(), &Vec::from_iter(peers.iter().map(|&peer| (peer, 8))))?;
        let length = |(&peer, length): (&usize, &Vec<u8>)| match length[..].try_into().map(u64::from_le_bytes)
        {
            Ok(length @ ..=MOST_BYTES) => Ok((peer, length as usize)),
            _ => Err(unreadable(peer)),
        };
        let mut all = swap(mine, &peers.iter().zip(&lengths).map(length).collect::<Result<Vec<_>>>()?)?;
        all.insert(here, mine.to_vec());
        Ok(all)
    }
}
