//! The operations that can be timed, and how their bandwidth is counted.

use std::fmt;
use std::str::FromStr;

use symgpu::{Collective, Error, Result};

/// What a sweep times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// A communicator's call, out of place. Rank 0 is the root, and `send-receive` goes round a ring.
    Collective(Collective),
    /// The team's own barrier on a stream, which needs no communicator.
    TeamBarrier,
    /// A put to the next rank that adds to a signal there.
    PutSignal,
    /// Allocating a symmetric buffer, not zeroed, and dropping it.
    HeapAlloc,
    /// A copy within each rank's device: the ceiling for bandwidth.
    Copy,
    /// A kernel's put with signal through a DMA queue, passed round a ring of ranks.
    DmaPutSignal,
    /// One such put after the queues have been idle for a second.
    DmaWake,
}

const OTHERS: [(Op, &str); 6] = [
    (Op::TeamBarrier, "team-barrier"),
    (Op::PutSignal, "put-signal"),
    (Op::HeapAlloc, "heap-alloc"),
    (Op::Copy, "copy"),
    (Op::DmaPutSignal, "dma-put-signal"),
    (Op::DmaWake, "dma-wake"),
];

impl Op {
    /// Every operation.
    pub fn all() -> impl Iterator<Item = Self> {
        Collective::ALL.iter().copied().map(Self::Collective).chain(OTHERS.map(|(op, _)| op))
    }

    /// Whether it takes a size.
    pub fn has_size(self) -> bool {
        !matches!(self, Self::TeamBarrier | Self::Collective(Collective::Barrier))
    }

    /// Whether a graph can hold it.
    pub fn can_be_captured(self) -> bool {
        !matches!(self, Self::HeapAlloc | Self::DmaWake)
    }

    /// Whether it takes a reduction.
    pub fn reduces(self) -> bool {
        matches!(
            self,
            Self::Collective(Collective::AllReduce | Collective::ReduceScatter | Collective::Reduce)
        )
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines them.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::Collective(Collective::AllReduce) => 2.0 * others,
            Self::HeapAlloc => 0.0,
            _ if self.pieces(2) > 1 => others,
            _ => 1.0,
        }
    }

    /// The bytes of all ranks' inputs and outputs together, over the size.
    pub fn memory_factor(self, ranks: usize) -> f64 {
        use Collective::{AllGather, Broadcast, Reduce, ReduceScatter};
        match self {
            Self::Collective(AllGather | ReduceScatter | Broadcast | Reduce) => ranks as f64 + 1.0,
            Self::HeapAlloc => 0.0,
            Self::DmaPutSignal | Self::DmaWake => 2.0,
            _ => 2.0 * ranks as f64,
        }
    }

    /// How many equal pieces its larger buffer has.
    pub(super) fn pieces(self, ranks: usize) -> usize {
        use Collective::{AllGather, AllToAll, AllToAllV, ReduceScatter};
        if matches!(self, Self::Collective(AllGather | ReduceScatter | AllToAll | AllToAllV)) {
            ranks
        } else {
            1
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Collective(collective) => collective.fmt(f),
            _ => f.pad(OTHERS.iter().find(|(op, _)| op == self).map_or("", |(_, name)| name)),
        }
    }
}

impl FromStr for Op {
    type Err = Error;

    /// Also takes nccl-tests' spellings, such as `all_reduce` and `alltoall`.
    fn from_str(name: &str) -> Result<Self> {
        let letters = |name: &str| name.to_ascii_lowercase().replace(['-', '_'], "");
        let found = Self::all().find(|op| letters(&op.to_string()) == letters(name));
        found.or_else(|| name.parse().ok().map(Self::Collective)).ok_or_else(|| {
            let known: Vec<_> = Self::all().map(|op| op.to_string()).collect();
            Error::invalid(format!("there is no operation {name:?}; use one of {}", known.join(", ")))
        })
    }
}
