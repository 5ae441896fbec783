//! Teams that span machines.
//!
//! Such a team is the team of each machine, plus a [`Span`]. Heaps, kernels and the status word stay on their
//! machine. Between machines there are only messages, which a [`Transport`] or the vendor's engine moves.

mod courier;
pub(super) mod open;
mod transport;
mod vendor;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};
pub use transport::Transport;

use self::courier::Courier;
use self::transport::{Channel, Patience};
use self::vendor::Vendor;
use super::agreement::unreadable;
use super::handle::Team;
use super::health::Health;
use super::{Member, TeamId};
use crate::lifetime::{Fate, Serial, Usage};
use crate::{Error, ErrorKind, Result, Stream, View};

/// What moves the data of a team between machines. See [`TeamOptions::engine`](crate::TeamOptions::engine).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Engine {
    /// The vendor's where it works on all ranks, and otherwise the transport.
    #[default]
    Auto,
    /// The collective library of the devices' vendor.
    Vendor,
    /// The [`Transport`] that the team was joined over, through pinned memory.
    Transport,
}

/// One message of [`Team::exchange`].
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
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
#[doc(hidden)]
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

pub(super) struct Span {
    pub members: Vec<Member>,
    /// The ranks on each machine.
    pub machines: Vec<Vec<usize>>,
    /// The team that was joined, and each rank's number in it.
    pub origin: (TeamId, Vec<usize>),
    pub checked: bool,
    engine: String,
    hosts: Hosts,
    /// Without it, the courier serves the streams.
    streams: Option<Vendor>,
    /// Messages match by their order, and share the staging memory.
    serial: Serial,
}

/// How the hosts of different machines talk.
enum Hosts {
    Transport(Channel, Courier),
    /// A network of their own, so that their messages never meet those of a stream.
    Vendor(Vendor, Stream),
}

/// The ranks of each machine, in the order of their first ranks.
pub(super) fn machines_of<'a>(names: impl Iterator<Item = &'a String>) -> Vec<Vec<usize>> {
    let (mut machines, mut numbers) = (Vec::<Vec<_>>::new(), rustc_hash::FxHashMap::default());
    for (rank, name) in names.enumerate() {
        let number = *numbers.entry(name).or_insert(machines.len());
        machines.resize_with(machines.len().max(number + 1), Vec::new);
        machines[number].push(rank);
    }
    machines
}

/// The machine of a rank of the team, and its position there.
fn seat_of(machines: &[Vec<usize>], rank: usize) -> (usize, usize) {
    let seat = machines
        .iter()
        .enumerate()
        .find_map(|(machine, ranks)| Some((machine, ranks.binary_search(&rank).ok()?)));
    seat.unwrap_or_default()
}

impl Span {
    pub fn channel(&self) -> Option<&Channel> {
        match &self.hosts {
            Hosts::Transport(channel, _) => Some(channel),
            Hosts::Vendor(..) => None,
        }
    }

    /// Gives the first rank of each machine the bytes of all of them. Only those ranks call it.
    pub fn swap(&self, health: &Health, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        const MOST_BYTES: u64 = 1 << 30;
        let patience = Patience {
            platform: &health.control.platform,
            timeout: health.timeout(),
            interrupt: &|| health.check(),
        };
        let (here, _) = seat_of(&self.machines, health.name(0));
        let peers: Vec<_> =
            self.machines.iter().map(|ranks| ranks[0]).filter(|&rank| rank != health.name(0)).collect();
        let swap = |mine: &[u8], from: &[(usize, usize)]| match &self.hosts {
            Hosts::Transport(channel, _) => channel.swap(&patience, mine, &peers, from),
            Hosts::Vendor(vendor, stream) => vendor.swap(&patience, stream, mine, from),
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

impl Team {
    /// Whether its ranks are on several machines.
    #[inline]
    pub fn spans_machines(&self) -> bool {
        self.1.is_some()
    }

    /// The ranks on each machine, in order.
    pub fn machines(&self) -> &[Vec<usize>] {
        self.1.as_ref().map_or(std::slice::from_ref(&self.0.everyone), |span| &span.machines)
    }

    /// The team of this machine's ranks, in their order. It shares this team's heap, timeout and failure.
    #[must_use]
    pub fn node(&self) -> Team {
        Team(self.0.clone(), None)
    }

    /// Makes a team of the ranks that have this rank's position on their machines. Collective.
    #[track_caller]
    pub fn across_nodes(&self) -> Result<Team> {
        self.split(self.health().rank, 0)
    }

    /// The name of what moves its data between machines, if it spans several.
    pub fn engine(&self) -> Option<&str> {
        self.1.as_ref().map(|span| &span.engine[..])
    }

    /// The number of `rank` in [`node`](Self::node), or [`ErrorKind::RemotePeer`] if it is on another machine.
    #[inline]
    #[doc(hidden)]
    pub fn node_rank(&self, rank: usize) -> Result<usize> {
        self.require_rank(rank)?;
        if !self.spans_machines() {
            return Ok(rank);
        }
        self.health().names.binary_search(&rank).map_err(|_| {
            let cause = format!(
                "rank {rank} is on another machine, out of reach of one-sided operations; use a communicator's send \
                 and receive"
            );
            Error::new(ErrorKind::RemotePeer, cause).with_rank(rank)
        })
    }

    /// Refuses a team that spans machines, with [`ErrorKind::RemotePeer`].
    #[inline]
    #[doc(hidden)]
    pub fn require_one_machine(&self) -> Result<()> {
        if !self.spans_machines() {
            return Ok(());
        }
        let cause = "the team spans machines, and this reaches only ranks of one; use Team::node";
        Err(Error::new(ErrorKind::RemotePeer, cause))
    }

    /// Queues messages through the engine between machines, which all progress together. It can be captured.
    ///
    /// Each direction has at most one message for each peer, and none for this rank. An empty message still waits
    /// for its peer. A rank's exchanges run in the order of the calls, whichever streams they are on.
    ///
    /// # Safety
    ///
    /// The host holds no slice of a pinned buffer that receives.
    #[track_caller]
    #[doc(hidden)]
    pub unsafe fn exchange(
        &self,
        stream: &Stream,
        signature: Signature,
        sends: &[Message<'_>],
        receives: &[Message<'_>],
    ) -> Result<()> {
        self.platform().call("Team::exchange", || {
            self.require_stream(stream)?;
            let held = self
                .1
                .as_ref()
                .ok_or_else(|| Error::invalid("the team is on one machine, and has no engine"))?;
            for messages in [sends, receives] {
                let mut peers: Vec<_> =
                    messages.iter().map(|message| message.peer).chain([self.rank()]).collect();
                peers.iter().try_for_each(|&peer| self.require_rank(peer))?;
                peers.sort_unstable();
                if peers.windows(2).any(|pair| pair[0] == pair[1]) {
                    return Err(Error::invalid(
                        "an exchange has at most one message each way for each other rank",
                    ));
                }
            }
            // Also checks the buffers before anything is queued.
            let take_turn = || {
                let mut usage = Usage::new();
                self.add_to(usage.keep(held).serialize(&held.serial));
                sends.iter().chain(receives).for_each(|message| _ = usage.touch(message.data));
                stream.enqueue(&usage, |_, _| Ok(()))
            };
            take_turn()?;
            let queued = match (&held.streams, &held.hosts) {
                _ if sends.is_empty() && receives.is_empty() => Ok(()),
                (Some(vendor), _) | (None, Hosts::Vendor(vendor, _)) => {
                    vendor.exchange(stream, [sends, receives], |usage| self.add_to(usage))
                }
                (None, Hosts::Transport(_, courier)) => {
                    courier.exchange(stream, signature, [sends, receives], |errand, ops| {
                        let mut usage = Usage::new();
                        // A team that fails meanwhile refuses the closing turn, so each wait keeps the courier itself.
                        self.add_to(usage.keep(errand).keep(held));
                        courier.add_to(&mut usage);
                        // SAFETY: `usage` keeps the words, and the courier ends the wait within the team's deadline.
                        stream.enqueue(&usage, |backend, stream| unsafe { backend.word_ops(stream, ops) })
                    })
                }
            };
            queued.and_then(|()| take_turn()).map_err(|error| self.fail(error))
        })
    }

    /// Whether [`exchange`](Self::exchange) compares signatures.
    #[doc(hidden)]
    pub fn compares_signatures(&self) -> bool {
        self.1.as_ref().is_some_and(|span| span.streams.is_none())
    }
}
