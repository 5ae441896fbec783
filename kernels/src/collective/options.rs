//! The choices that a communicator offers.

use std::fmt;
use std::str::FromStr;

use symgpu_hal::{Error, Result};

use super::reduction::named;

/// A kind of call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the reduction of all inputs.
    AllReduce,
    /// Each rank gets one piece of that reduction.
    ReduceScatter,
    /// Every rank gets all inputs.
    AllGather,
    /// Every rank gets the root's input.
    Broadcast,
    /// The root gets the reduction of all inputs.
    Reduce,
    /// Each rank gets one piece from every rank.
    AllToAll,
    /// The same, with pieces of any length.
    AllToAllV,
    /// Messages between two ranks.
    SendReceive,
    /// No stream passes until all have come.
    Barrier,
}

impl Collective {
    /// Every kind.
    pub const ALL: &[Self] = &[
        Self::AllReduce,
        Self::ReduceScatter,
        Self::AllGather,
        Self::Broadcast,
        Self::Reduce,
        Self::AllToAll,
        Self::AllToAllV,
        Self::SendReceive,
        Self::Barrier,
    ];

    fn names(self) -> &'static [&'static str] {
        match self {
            Self::AllReduce => &["all-reduce"],
            Self::ReduceScatter => &["reduce-scatter"],
            Self::AllGather => &["all-gather"],
            Self::Broadcast => &["broadcast"],
            Self::Reduce => &["reduce"],
            Self::AllToAll => &["all-to-all"],
            Self::AllToAllV => &["all-to-all-v"],
            Self::SendReceive => &["send-receive", "sendrecv"],
            Self::Barrier => &["barrier"],
        }
    }
}

/// How a collective moves its data. One that a collective lacks leaves it to choose by size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Chosen by size.
    #[default]
    Auto,
    /// One hop of the LL protocol, in which data travels with its own flags: the lowest latency, at twice the bytes.
    Packets,
    /// Data goes straight from where it is to each rank that needs it.
    OneShot,
    /// Each rank fetches one slice and hands it to all who need it. For all-reduce, broadcast and reduce.
    TwoShot,
    /// The switch (NVLS) sums, in any order, and stores to all ranks. For all-reduce, reduce-scatter, all-gather and
    /// broadcast. Where the hardware, the type or [`deterministic`](CommunicatorOptions::deterministic) rule that out,
    /// it is emulated by two-shot or one-shot.
    Multicast,
    /// The copy engines move the data. For all-gather and all-to-all, with [`CommunicatorOptions::dma`].
    Dma,
    /// Two-shot in the LL protocol, with no fence or barrier. For all-reduce, on up to 8 ranks.
    TwoShotPackets,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: &[Self] = &[
        Self::Auto,
        Self::Packets,
        Self::OneShot,
        Self::TwoShot,
        Self::Multicast,
        Self::Dma,
        Self::TwoShotPackets,
    ];

    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Auto => &["auto"],
            Self::Packets => &["packets", "packet"],
            Self::OneShot => &["one-shot"],
            Self::TwoShot => &["two-shot"],
            Self::Multicast => &["multicast"],
            Self::Dma => &["dma"],
            Self::TwoShotPackets => &["two-shot-packets"],
        }
    }
}

named!(Collective, "collective");
named!(Algorithm, "algorithm");

/// How to make a [`Communicator`](super::Communicator). All ranks give the same.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CommunicatorOptions {
    pub(super) algorithm: Algorithm,
    pub(super) deterministic: bool,
    pub(super) dma: bool,
    pub(super) scratch_bytes: Option<usize>,
    pub(super) max_blocks: Option<u32>,
    pub(super) first_epoch: u32,
}

impl CommunicatorOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Forces an algorithm.
    #[must_use]
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.algorithm = algorithm;
        self
    }

    /// Rules out whatever does not reduce in rank order, so that results repeat bit for bit on any machine.
    #[must_use]
    pub fn deterministic(mut self, deterministic: bool) -> Self {
        self.deterministic = deterministic;
        self
    }

    /// Reserves copy engines, which [`Algorithm::Dma`] needs. Forcing that algorithm here does so too.
    #[must_use]
    pub fn dma(mut self, dma: bool) -> Self {
        self.dma = dma;
        self
    }

    /// Sets the memory through which ordinary buffers are staged, from 64 KiB to 48 MiB. The default is
    /// 32 MiB, or a 256th of a small device.
    #[must_use]
    pub fn scratch_bytes(mut self, bytes: usize) -> Self {
        self.scratch_bytes = Some(bytes);
        self
    }

    /// Sets the most blocks that move data, up to 128 and to one for each multiprocessor. The default is 64.
    #[must_use]
    pub fn max_blocks(mut self, blocks: u32) -> Self {
        self.max_blocks = Some(blocks);
        self
    }

    /// Starts the device's counts of calls here, so that a test can reach their wrap at 2^32.
    #[must_use]
    pub fn first_epoch(mut self, epoch: u32) -> Self {
        self.first_epoch = epoch;
        self
    }
}
