//! Seeded inputs: special values, and random ones that favour the hard cases.

use fastrand::Rng;
use half::{bf16, f16};

use crate::Result;
use crate::case::BUFFER_BYTES;

/// Round 0 starts with every pair of this many special values in the first two buffers.
const SPECIALS: usize = 24;

#[derive(Clone, Copy, PartialEq)]
enum Range {
    Any,
    /// Small integers, as shifts and positions are. Sums of them are exact in any order.
    Small,
    /// Between -3 and 3.
    Moderate,
}

/// An element type such as `u32` or `bf16`, with an optional `.small` or `.moderate`.
#[derive(Clone, Copy)]
pub struct Kind {
    pub bytes: usize,
    /// Bits of fraction; 0 for an integer.
    fraction: u32,
    range: Range,
}

impl Kind {
    pub fn parse(text: &str) -> Result<Self> {
        let (name, range) = match text.split_once('.') {
            Some((name, "small")) => (name, Range::Small),
            Some((name, "moderate")) => (name, Range::Moderate),
            _ => (text, Range::Any),
        };
        let (bytes, fraction) = match name {
            "u8" => (1, 0),
            "u16" => (2, 0),
            "u32" => (4, 0),
            "u64" => (8, 0),
            "f16" => (2, 10),
            "bf16" => (2, 7),
            "f32" => (4, 23),
            "f64" => (8, 52),
            _ => return Err(format!("unknown type `{text}`").into()),
        };
        Ok(Self { bytes, fraction, range })
    }

    pub fn get(self, buffer: &[u8], index: usize) -> u64 {
        let bytes = buffer.iter().skip(index * self.bytes).take(self.bytes);
        bytes.rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
    }

    pub fn value(self, bits: u64) -> Option<f64> {
        match self.fraction {
            0 => None,
            7 => Some(bf16::from_bits(bits as u16).into()),
            10 => Some(f16::from_bits(bits as u16).into()),
            23 => Some(f32::from_bits(bits as u32).into()),
            _ => Some(f64::from_bits(bits)),
        }
    }

    fn bits(self, value: f64) -> u64 {
        match self.fraction {
            0 => value as i64 as u64,
            7 => bf16::from_f32(value as f32).to_bits().into(),
            10 => f16::from_f32(value as f32).to_bits().into(),
            23 => (value as f32).to_bits().into(),
            _ => value.to_bits(),
        }
    }

    fn specials(self) -> [u64; SPECIALS] {
        let sign = 1u64 << (8 * self.bytes - 1);
        if self.fraction == 0 {
            let half = 1 << (4 * self.bytes);
            let fixed = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, 63, 64, 255, 256];
            let rest = [!0, !1, sign, sign - 1, sign + 1, half, half - 1, 0x80_0000, 0xaaaa_aaaa_aaaa_aaaa];
            return std::array::from_fn(|index| if index < 15 { fixed[index] } else { rest[index - 15] });
        }
        let (normal, one) = (1 << self.fraction, self.bits(1.0));
        let infinity = sign - normal;
        let signed = [0, 1, normal, one, infinity, infinity - 1, self.bits(2.5)];
        let nans = [infinity | normal >> 1 | 5, sign | infinity | 3];
        let near = [normal - 1, normal + 1, one - 1, one + 1];
        let others = [0.5, 65520.0, 2147483648.0, -9223372036854775808.0].map(|value| self.bits(value));
        let mut all =
            signed.into_iter().flat_map(|bits| [bits, bits | sign]).chain(nans).chain(near).chain(others);
        std::array::from_fn(|_| all.next().unwrap_or(0))
    }

    fn random(self, rng: &mut Rng) -> u64 {
        match (self.range, rng.u8(..8)) {
            (Range::Small, _) => self.bits(rng.u8(..70).into()),
            (Range::Moderate, _) => self.bits(6.0 * rng.f64() - 3.0),
            (_, 0) => self.specials()[rng.usize(..SPECIALS)],
            (_, 1..=3) => rng.u64(..),
            _ if self.fraction == 0 => (rng.i64(..) >> rng.u32(..64)) as u64,
            // Few bits make ties and exact results likely.
            (_, choice) => {
                let span = if choice == 4 && self.bytes > 2 { 160 } else { 12 };
                let value = (4.0 * rng.f64() - 2.0) * 2f64.powi(rng.i32(-span..span));
                self.bits(value) & u64::MAX << rng.u32(..self.fraction)
            }
        }
    }
}

pub fn generate(kinds: &[Kind; 3], round: u64) -> [Vec<u8>; 3] {
    let mut rng = Rng::with_seed(round);
    std::array::from_fn(|operand| {
        let (kind, mut buffer) = (kinds[operand], Vec::with_capacity(BUFFER_BYTES));
        let specials = kind.specials();
        for index in 0..BUFFER_BYTES / kind.bytes {
            let bits = if round == 0 && kind.range == Range::Any && index < SPECIALS * SPECIALS {
                specials[[index, index / SPECIALS, index / 7][operand] % SPECIALS]
            } else {
                kind.random(&mut rng)
            };
            buffer.extend_from_slice(&bits.to_le_bytes()[..kind.bytes]);
        }
        buffer
    })
}
