//! Floating-point formats, and rounding into them.

use crate::number::exact::Exact;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Round {
    Nearest,

    Zero,
    Down,
    Up,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    E4m3,
    E5m2,
    F16,
    Bf16,
    /// As 19 bits; a register holds them at the top of 32.
    Tf32,
    F32,
    F64,
}

impl Format {
    /// Bits of exponent and of stored fraction.
    const fn fields(self) -> (u32, u32) {
        match self {
            Self::E4m3 => (4, 3),
            Self::E5m2 => (5, 2),
            Self::F16 => (5, 10),
            Self::Bf16 => (8, 7),
            Self::Tf32 => (8, 10),
            Self::F32 => (8, 23),
            Self::F64 => (11, 52),
        }
    }

    pub const fn sign(self) -> u64 {
        let (exponent, fraction) = self.fields();
        1 << (exponent + fraction)
    }

    /// The first magnitude that is not finite. E4M3 has no infinity, so there it is the NaN.
    pub const fn infinity(self) -> u64 {
        match self {
            Self::E4m3 => 0x7f,
            _ => self.sign() - self.smallest_normal(),
        }
    }

    pub const fn smallest_normal(self) -> u64 {
        1 << self.fields().1
    }

    /// The NaN that a GPU's arithmetic produces.
    pub const fn nan(self) -> u64 {
        match self {
            Self::F64 => 0xfff8 << 48,
            _ => self.sign() - 1,
        }
    }

    /// The exponent of the last bit of a subnormal.
    const fn least_exponent(self) -> i32 {
        let (exponent, fraction) = self.fields();
        2 - (1 << (exponent - 1)) - fraction as i32
    }

    /// Replaces a subnormal by a zero of its sign, and drops the bits above the format.
    pub fn flush(self, bits: u64) -> u64 {
        let magnitude = bits & (self.sign() - 1);
        bits & self.sign() | if magnitude < self.smallest_normal() { 0 } else { magnitude }
    }

    /// The value of some bits; every format fits `f64` exactly.
    pub fn decode(self, bits: u64) -> f64 {
        match self {
            Self::F64 => return f64::from_bits(bits),
            Self::F32 => return f32::from_bits(bits as u32).into(),
            Self::Bf16 => return f32::from_bits((bits as u32) << 16).into(),
            _ => {}
        }
        let magnitude = bits & (self.sign() - 1);
        let value = if magnitude < self.infinity() {
            let (significand, exponent) = self.split(magnitude);
            significand as f64 * f64::from_bits(((exponent + 1023) as u64) << 52)
        } else if magnitude == self.infinity() && self != Self::E4m3 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if bits & self.sign() == 0 { value } else { -value }
    }

    /// A finite magnitude as `significand * 2^exponent`.
    pub fn split(self, magnitude: u64) -> (u64, i32) {
        let steps = (magnitude >> self.fields().1).saturating_sub(1);
        (magnitude - (steps << self.fields().1), self.least_exponent() + steps as i32)
    }

    /// Rounds any `f64`.
    pub fn encode(self, value: f64, round: Round) -> u64 {
        if value.is_nan() {
            self.nan()
        } else if value.is_infinite() {
            self.infinity() | if value < 0.0 { self.sign() } else { 0 }
        } else {
            self.round(Exact::of(value), round)
        }
    }

    pub fn round(self, value: Exact, round: Round) -> u64 {
        let sign = if value.negative { self.sign() } else { 0 };
        if value.significand == 0 {
            return sign;
        }
        let fraction = self.fields().1;
        let top = value.exponent + value.significand.ilog2() as i32;
        let last = (top - fraction as i32).max(self.least_exponent());
        let outward = matches!((round, value.negative), (Round::Up, false) | (Round::Down, true));
        // Two bits below the last: a half, and whether anything lies under that.
        let scaled = value.scaled_to(last - 2);
        let (kept, rest) = (scaled >> 2, scaled & 3);
        let increment = match round {
            Round::Nearest => rest > 2 || rest == 2 && kept & 1 == 1,

            _ => outward && rest != 0,
        };
        let magnitude = (((last - self.least_exponent()) as u128) << fraction) + kept + u128::from(increment);
        let overflows = outward || round == Round::Nearest;
        sign | magnitude.min((self.infinity() - u64::from(!overflows)).into()) as u64
    }
}
