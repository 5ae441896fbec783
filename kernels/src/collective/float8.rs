//! The 8-bit floats of the OCP standard, with the conversions that `element.cuh` has on the device.

use bytemuck::{Pod, Zeroable};

macro_rules! float8 {
    ($(#[$doc:meta])* $name:ident, mantissa $mantissa:literal, bias $bias:literal, largest $largest:literal) => {
        $(#[$doc])*
        ///
        /// It holds the bits, and so do its comparisons.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(pub u8);

        impl $name {
            const FORMAT: Format = Format { mantissa: $mantissa, bias: $bias, largest: $largest };

            /// The nearest value, with ties to even. Too large a number becomes the largest, as it does in NCCL.
            pub fn from_f32(value: f32) -> Self {
                Self(Self::FORMAT.encode(value))
            }

            /// Its exact value.
            pub fn to_f32(self) -> f32 {
                Self::FORMAT.decode(self.0)
            }
        }
    };
}

float8! {
    /// `float8_e4m3fn`: up to 448, with NaN and no infinity.
    F8E4M3, mantissa 3, bias 7, largest 0x7e
}
float8! {
    /// `float8_e5m2`: up to 57,344, with NaN and infinities.
    F8E5M2, mantissa 2, bias 15, largest 0x7b
}

const SIGN: u8 = 0x80;
const NAN: u8 = 0x7f;

struct Format {
    mantissa: i32,
    bias: i32,
    /// The bits of the largest number. The next are those of infinity, unless they are NaN's.
    largest: u8,
}

impl Format {
    fn decode(&self, bits: u8) -> f32 {
        let (magnitude, one) = (bits & !SIGN, 1 << self.mantissa);
        let (exponent, fraction) = (i32::from(magnitude >> self.mantissa), magnitude % one);
        let digits = if exponent == 0 { fraction } else { one + fraction };
        let value = match magnitude {
            _ if magnitude <= self.largest => {
                f32::from(digits) * 2_f32.powi(exponent.max(1) - self.bias - self.mantissa)
            }
            _ if fraction == 0 => f32::INFINITY,
            _ => f32::NAN,
        };
        if bits & SIGN == 0 { value } else { -value }
    }

    fn encode(&self, value: f32) -> u8 {
        let exponent = ((value.abs().to_bits() >> 23) as i32 - 127).max(1 - self.bias);
        let digits = (value.abs() / 2_f32.powi(exponent - self.mantissa)).round_ties_even().min(256.0) as i32;
        let magnitude = match ((exponent + self.bias - 1) << self.mantissa) + digits {
            _ if value.is_nan() => return NAN,
            _ if value.is_infinite() && self.largest + 1 != NAN => self.largest + 1,
            magnitude => magnitude.min(self.largest.into()) as u8,
        };
        if value.is_sign_negative() { magnitude | SIGN } else { magnitude }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_number_survives_a_round_trip_and_e5m2_is_the_top_of_an_f16() {
        for bits in 0..=u8::MAX {
            let (short, long) = (F8E4M3(bits).to_f32(), F8E5M2(bits).to_f32());
            let half = half::f16::from_bits(u16::from(bits) << 8).to_f32();
            assert!(long == half || (long.is_nan() && half.is_nan()), "{bits:#x}");
            assert_eq!(F8E4M3::from_f32(short).0, if short.is_nan() { NAN } else { bits });
            assert_eq!(F8E5M2::from_f32(long).0, if long.is_nan() { NAN } else { bits });
        }
    }

    #[test]
    fn rounding_goes_to_even_and_saturates() {
        let rounded =
            [17.0, 19.0, 1e9, f32::INFINITY, 0.001, 0.0009].map(|value| F8E4M3::from_f32(value).to_f32());
        assert_eq!(rounded, [16.0, 20.0, 448.0, 448.0, 0.001953125, 0.0]);
        assert_eq!(F8E5M2::from_f32(-1e9).to_f32(), -57344.0);
    }
}
