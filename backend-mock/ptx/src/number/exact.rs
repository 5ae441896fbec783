//! Arithmetic with enough bits that one later rounding, in any direction, is correct.

use crate::number::{Format, Round};

/// `significand * 2^exponent`. A result that needs more bits has its lowest one set, far below any
/// format's last place.
#[derive(Clone, Copy, Debug)]
pub struct Exact {
    pub negative: bool,
    pub significand: u128,
    pub exponent: i32,
}

impl Exact {
    /// `value` must be finite.
    pub fn of(value: f64) -> Self {
        let (significand, exponent) = Format::F64.split(value.abs().to_bits());
        Self { negative: value.is_sign_negative(), significand: significand.into(), exponent }
    }

    pub fn of_integer(value: i128) -> Self {
        Self { negative: value < 0, significand: value.unsigned_abs(), exponent: 0 }
    }

    /// The significand for another exponent. Bits that fall off set the lowest.
    pub fn scaled_to(self, exponent: i32) -> u128 {
        match exponent - self.exponent {
            left @ ..=0 => self.significand << -left,
            right @ 1..128 => self.significand >> right | u128::from(self.significand << (128 - right) != 0),
            _ => u128::from(self.significand != 0),
        }
    }

    /// Moves the leading bit up to bit `top`.
    fn normalised(self, top: u32) -> Self {
        let shift = top - self.significand.checked_ilog2().unwrap_or(top);
        Self { significand: self.significand << shift, exponent: self.exponent - shift as i32, ..self }
    }

    /// Both must come from [`of`](Self::of), as must the operands of `over` and `root`.
    pub fn times(self, other: Self) -> Self {
        Self {
            negative: self.negative != other.negative,
            significand: self.significand * other.significand,
            exponent: self.exponent + other.exponent,
        }
    }

    /// `round` decides only the sign of a zero.
    pub fn plus(self, other: Self, round: Round) -> Self {
        match (self.significand, other.significand) {
            (1.., 0) => return self,
            (0, 1..) => return other,
            _ => {}
        }
        let (a, b) = (self.normalised(125), other.normalised(125));
        let exponent = a.exponent.max(b.exponent);
        let signed = |x: Self| {
            if x.negative { -(x.scaled_to(exponent) as i128) } else { x.scaled_to(exponent) as i128 }
        };
        let sum = signed(a) + signed(b);
        let zero_is_negative = if a.negative == b.negative { a.negative } else { round == Round::Down };
        Self { negative: sum < 0 || sum == 0 && zero_is_negative, significand: sum.unsigned_abs(), exponent }
    }

    /// `other` must not be zero.
    pub fn over(self, other: Self) -> Self {
        let a = self.normalised(125);
        let inexact = !a.significand.is_multiple_of(other.significand);
        Self {
            negative: a.negative != other.negative,
            significand: (a.significand / other.significand) | u128::from(inexact),
            exponent: a.exponent - other.exponent,
        }
    }

    /// The square root of the magnitude.
    pub fn root(self) -> Self {
        let a = self.normalised(124);
        let square = a.significand << (a.exponent & 1);
        let root = square.isqrt();
        Self { significand: root | u128::from(root * root != square), exponent: a.exponent >> 1, ..self }
    }
}
