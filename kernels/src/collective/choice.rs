//! How a call is to run, and the built-in table of that.

use std::fmt;
use std::str::FromStr;

use symgpu_hal::{Error, Result};

use super::layout::{FEW_BLOCKS, Layout};
use super::reduction::named;
use super::{Algorithm, Collective};

/// Whether the peers of a call can reach its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BufferKind {
    /// They cannot, so large messages pass through scratch memory.
    Ordinary,
    /// They can: the buffers are in the team's heap.
    Symmetric,
}

impl BufferKind {
    /// Both kinds.
    pub const ALL: &[Self] = &[Self::Ordinary, Self::Symmetric];

    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Ordinary => &["ordinary"],
            Self::Symmetric => &["symmetric"],
        }
    }
}

named!(BufferKind, "kind of buffer");

/// How a call runs. Get one from [`Communicator::choices`](super::Communicator::choices).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Choice {
    /// How the data moves.
    pub algorithm: Algorithm,
    /// The most blocks to launch. The communicator's own limit applies too.
    pub blocks: u32,
    /// How much of the message a block moves in one step of the pipeline through scratch memory.
    pub step_bytes: u32,
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} blocks, steps of {} bytes", self.algorithm, self.blocks, self.step_bytes)
    }
}

/// What a choice depends on.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub collective: Collective,
    pub kind: BufferKind,
    /// The bytes of one piece.
    pub piece: usize,
}

const KIB: usize = 1 << 10;
/// That kernel's offsets have 32 bits.
const MOST_TWO_SHOT_PACKETS: usize = 1 << 30;
const STEP_BYTES: u32 = 32 << 10;

/// A row of the built-in table. The first that fits a call decides.
struct Rule {
    algorithm: Algorithm,
    /// The kind of buffer that it is limited to.
    kind: Option<BufferKind>,
    /// The most bytes of a piece, for so many ranks.
    most: fn(usize) -> usize,
}

/// Measured on Hopper GPUs. A one-shot algorithm moves a piece for each rank, so its range shrinks with the team.
const PEER_RULES: &[Rule] = &[
    Rule { algorithm: Algorithm::Packets, kind: None, most: |ranks| 256 * KIB / ranks },
    Rule { algorithm: Algorithm::TwoShotPackets, kind: None, most: |ranks| 2048 * KIB / ranks },
    Rule {
        algorithm: Algorithm::TwoShotPackets,
        kind: Some(BufferKind::Ordinary),
        most: |ranks| if ranks <= 4 { 16384 * KIB / ranks } else { 1024 * KIB },
    },
    Rule { algorithm: Algorithm::OneShot, kind: None, most: |ranks| 1024 * KIB / ranks },
    Rule { algorithm: Algorithm::TwoShot, kind: None, most: |_| usize::MAX },
];

/// Polling host memory competes with the data for PCIe, so packets pay only while they are few.
const HOST_RULES: &[Rule] = &[
    Rule { algorithm: Algorithm::Packets, kind: None, most: |ranks| 16 * KIB / ranks },
    Rule { algorithm: Algorithm::TwoShotPackets, kind: None, most: |_| 128 * KIB },
    Rule { algorithm: Algorithm::TwoShot, kind: None, most: |_| usize::MAX },
];

impl Shape {
    /// Whether the collective has this algorithm on this team.
    pub fn has(self, layout: &Layout, algorithm: Algorithm) -> bool {
        let collective = self.collective;
        match algorithm {
            Algorithm::Auto => false,
            Algorithm::Packets => true,
            // An empty message takes one round of packets, which finds a rank whose own is not empty.
            _ if self.piece == 0 => false,
            Algorithm::OneShot => true,
            Algorithm::TwoShot => !collective.scatters() && !collective.gathers(),
            Algorithm::TwoShotPackets => {
                collective == Collective::AllReduce
                    && layout.two_shot_blocks > 0
                    && self.piece <= MOST_TWO_SHOT_PACKETS
            }
            Algorithm::Multicast => !matches!(collective, Collective::Reduce | Collective::AllToAll),
            Algorithm::Dma => collective.gathers(),
        }
    }

    /// The choice where nothing is forced and nothing was tuned.
    pub fn built_in(self, layout: &Layout) -> Choice {
        let fits = |rule: &&Rule| {
            let takes_one_launch =
                rule.algorithm != Algorithm::Packets || self.piece <= layout.packet_capacity();
            self.has(layout, rule.algorithm)
                && rule.kind.is_none_or(|kind| kind == self.kind)
                && self.piece <= (rule.most)(layout.ranks)
                && takes_one_launch
        };
        let rules = if layout.hardware.through_host { HOST_RULES } else { PEER_RULES };
        Choice::of(layout, rules.iter().find(fits).map_or(Algorithm::OneShot, |rule| rule.algorithm))
    }

    /// The choices that are worth timing, the built-in one first. All of them reduce in rank order.
    pub fn candidates(self, layout: &Layout) -> Vec<Choice> {
        let mut choices = vec![self.built_in(layout)];
        let has_slices = self.has(layout, Algorithm::TwoShot);
        for (algorithm, most) in [
            (Algorithm::Packets, layout.packet_capacity()),
            (Algorithm::TwoShotPackets, 16384 * KIB),
            (Algorithm::OneShot, if has_slices && layout.ranks > 2 { 4096 * KIB } else { usize::MAX }),
            (Algorithm::TwoShot, usize::MAX),
        ] {
            let usual = Choice::of(layout, algorithm);
            let is_pipelined = self.kind == BufferKind::Ordinary
                && matches!(algorithm, Algorithm::OneShot | Algorithm::TwoShot)
                && self.piece > 256 * KIB;
            let steps = [usual.step_bytes, usual.step_bytes / 2, usual.step_bytes * 2];
            let blocks =
                [usual.blocks, layout.blocks as u32, usual.blocks.div_ceil(2), usual.blocks.div_ceil(4)];
            for &blocks in &blocks[..if algorithm == Algorithm::Packets { 1 } else { 4 }] {
                for &step_bytes in &steps[..if is_pipelined { 3 } else { 1 }] {
                    let choice = Choice { algorithm, blocks, step_bytes };
                    if self.has(layout, algorithm) && self.piece <= most && !choices.contains(&choice) {
                        choices.push(choice);
                    }
                }
            }
        }
        choices
    }
}

impl Choice {
    /// An algorithm with its usual blocks and steps.
    pub(super) fn of(layout: &Layout, algorithm: Algorithm) -> Self {
        let (blocks, step_bytes) = match algorithm {
            Algorithm::Packets => (layout.packet_blocks, STEP_BYTES),
            Algorithm::Multicast => (layout.blocks.min(FEW_BLOCKS), 4 * STEP_BYTES),
            _ if layout.hardware.through_host => (layout.blocks.min(FEW_BLOCKS), STEP_BYTES),
            _ => (layout.blocks, STEP_BYTES),
        };
        Self { algorithm, blocks: blocks as u32, step_bytes }
    }

    /// Its blocks, where at most `limit` fit.
    pub(super) fn blocks_within(self, limit: usize) -> usize {
        (self.blocks as usize).clamp(1, limit)
    }
}
