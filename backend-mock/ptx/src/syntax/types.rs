//! PTX's fundamental types.

use crate::error::{Error, Result};
use crate::number::Format;
use crate::syntax::lexer::Literal;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Predicate,
    Bits,
    Unsigned,
    Signed,
    Float(Format),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Type {
    pub class: Class,
    /// The width of the whole value.
    pub bits: u8,
    /// Whether it holds two values side by side, as `.f16x2` does.
    pub paired: bool,
}

impl Type {
    pub const PREDICATE: Self = Self::new(Class::Predicate, 1);
    pub const U32: Self = Self::new(Class::Unsigned, 32);
    pub const U64: Self = Self::new(Class::Unsigned, 64);
    pub const F32: Self = Self::new(Class::Float(Format::F32), 32);
    pub const F64: Self = Self::new(Class::Float(Format::F64), 64);

    pub const fn new(class: Class, bits: u8) -> Self {
        Self { class, bits, paired: false }
    }

    pub fn parse(name: &str) -> Option<Self> {
        let pair = |class, bits| Self { class, bits, paired: true };
        let (class, width) = match name.as_bytes() {
            b"f32" => return Some(Self::F32),
            b"f64" => return Some(Self::F64),
            b"f16" => return Some(Self::new(Class::Float(Format::F16), 16)),
            b"bf16" => return Some(Self::new(Class::Float(Format::Bf16), 16)),
            b"tf32" => return Some(Self::new(Class::Float(Format::Tf32), 32)),
            b"f16x2" => return Some(pair(Class::Float(Format::F16), 32)),
            b"bf16x2" => return Some(pair(Class::Float(Format::Bf16), 32)),
            b"e4m3x2" => return Some(pair(Class::Float(Format::E4m3), 16)),
            b"e5m2x2" => return Some(pair(Class::Float(Format::E5m2), 16)),
            b"u16x2" => return Some(pair(Class::Unsigned, 32)),
            b"s16x2" => return Some(pair(Class::Signed, 32)),
            b"pred" => return Some(Self::PREDICATE),
            b"b128" => return Some(Self::new(Class::Bits, 128)),
            [b'b', width @ ..] => (Class::Bits, width),
            [b'u', width @ ..] => (Class::Unsigned, width),
            [b's', width @ ..] => (Class::Signed, width),
            _ => return None,
        };
        let bits = match width {
            b"8" => 8,
            b"16" => 16,
            b"32" => 32,
            b"64" => 64,
            _ => return None,
        };
        Some(Self::new(class, bits))
    }

    pub fn bytes(self) -> u8 {
        self.bits.div_ceil(8)
    }

    pub fn format(self) -> Option<Format> {
        if let Class::Float(format) = self.class { Some(format) } else { None }
    }

    pub fn is_predicate(self) -> bool {
        matches!(self.class, Class::Predicate)
    }

    pub fn is_signed(self) -> bool {
        matches!(self.class, Class::Signed)
    }

    /// Whether it is one integer of at most 64 bits.
    pub fn is_integer(self) -> bool {
        matches!(self.class, Class::Bits | Class::Unsigned | Class::Signed) && !self.paired && self.bits <= 64
    }

    /// One of a pair's halves, or the type itself.
    pub fn element(self) -> Self {
        Self::new(self.class, self.bits >> u8::from(self.paired))
    }

    /// The bits of a constant used as this type.
    pub fn encode(self, literal: Literal) -> Result<u64> {
        Ok(match (literal, self.class, self.bits) {
            (Literal::Integer(value), Class::Bits | Class::Unsigned | Class::Signed, ..=64) => value,
            (Literal::Integer(0), Class::Float(_), _) => 0,
            (Literal::Single(bits), Class::Float(Format::F32) | Class::Bits, 32) => bits.into(),
            (Literal::Single(bits), Class::Float(Format::F64), _) => {
                f64::from(f32::from_bits(bits)).to_bits()
            }
            (Literal::Double(value), Class::Float(Format::F32), _) => (value as f32).to_bits().into(),
            (Literal::Double(value), Class::Float(Format::F64) | Class::Bits, 64) => value.to_bits(),
            _ => return Err(Error::malformed("a constant does not fit the type that it is used as")),
        })
    }
}
