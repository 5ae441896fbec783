//! A program as data. Every rank runs the same one, on its own values.

use std::ops::Range;

use crate::author::*;

pub struct Program {
    pub streams: usize,
    /// The elements of every buffer.
    pub len: usize,
    pub actions: Vec<Action>,
}

/// Buffers, events and graphs are numbered in the order in which they are made.
#[derive(Clone, Debug)]
pub enum Action {
    Allocate {
        stream: usize,
        space: Space,
    },
    Drop {
        buffer: usize,
    },
    Queue {
        stream: usize,
        work: Vec<Work>,
    },
    Capture {
        stream: usize,
        work: Vec<Work>,
    },
    Replay {
        stream: usize,
        graph: usize,
    },
    Record {
        stream: usize,
    },
    Wait {
        stream: usize,
        event: usize,
    },
    /// Holds a stream until the next check.
    Hold {
        stream: usize,
    },
    Check {
        stream: usize,
        buffer: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Device,
    Pinned,
    Symmetric,
}

#[derive(Clone, Debug)]
pub struct Span {
    pub buffer: usize,
    pub range: Range<usize>,
}

/// Something that writes `to`, and reads `from` if it has one. The two are in different buffers.
#[derive(Clone, Debug)]
pub struct Work {
    pub operation: Operation,
    pub to: Span,
    pub from: Option<Span>,
}

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Fill(u32),
    Write {
        key: u64,
        number: Number,
    },
    Copy,
    Step(u32),
    /// To the rank that is `shift` further on, with a signal or between two barriers.
    Put {
        shift: usize,
        signalled: bool,
    },
    Collective(Exchange),
}

/// A collective. With no `from`, it works in place.
#[derive(Clone, Copy, Debug)]
pub enum Exchange {
    AllReduce(Number),
    ReduceScatter(Number),
    Reduce { number: Number, root: usize },
    AllGather,
    Broadcast { root: usize },
    AllToAll,
    SendReceive { shift: usize },
}

/// What a 32-bit word holds. Floats are small whole numbers, so their sums are exact in any order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    U32,
    F32,
    TwoBf16,
}

impl Number {
    /// The words that one rank writes for `key`.
    pub fn values(self, key: u64, rank: usize, len: usize) -> Vec<u32> {
        let mut words = vec![0u32; len];
        fastrand::Rng::with_seed(key ^ (rank as u64) << 48).fill(bytemuck::cast_slice_mut(&mut words));
        let small = |bits: u32| (bits % 4) as f32;
        match self {
            Self::U32 => {}
            Self::F32 => words.iter_mut().for_each(|word| *word = small(*word).to_bits()),
            Self::TwoBf16 => words.iter_mut().for_each(|word| *word = pack(small(*word), small(*word >> 2))),
        }
        words
    }

    pub fn add(self, a: u32, b: u32) -> u32 {
        let sum = |a, b| f32::from_bits(a) + f32::from_bits(b);
        match self {
            Self::U32 => a.wrapping_add(b),
            Self::F32 => sum(a, b).to_bits(),
            Self::TwoBf16 => pack(sum(a << 16, b << 16), sum(a >> 16 << 16, b >> 16 << 16)),
        }
    }
}

fn pack(low: f32, high: f32) -> u32 {
    u32::from(bf16::from_f32(low).to_bits()) | u32::from(bf16::from_f32(high).to_bits()) << 16
}
