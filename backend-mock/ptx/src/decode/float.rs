//! Floating-point instructions. Rounding to nearest in single and double precision uses the host's
//! arithmetic; everything else is computed exactly and rounded once.

use crate::decode::function::Builder;
use crate::error::Result;
use crate::ir::{Alu, Mode, by_lane, by_row};
use crate::number::float::{self, double_bits, elementwise, single, single_bits};
use crate::number::{Format, Round};
use crate::syntax::instruction::{Opcode, Operand};

/// An [`Alu`] that applies a function to one value or to both halves of a pair.
macro_rules! paired {
    ($function:expr) => {
        by_lane(|a, b, c, mode| elementwise(a, b, c, mode, $function))
    };
}

pub fn rounding(name: &str) -> Option<Round> {
    Some(match name {
        "rn" => Round::Nearest,
        "rz" => Round::Zero,
        "rm" => Round::Down,
        "rp" => Round::Up,
        _ => return None,
    })
}

/// The mode of an instruction on one type that has arithmetic.
pub fn float_mode(opcode: &mut Opcode<'_>) -> Result<(Format, Mode)> {
    let ty = opcode.ty()?;
    match ty.format() {
        Some(format @ (Format::F16 | Format::Bf16 | Format::F32 | Format::F64)) => {
            Ok((format, Mode { flush: opcode.take("ftz"), ..Mode::of(ty) }))
        }
        _ => Err(opcode.unsupported()),
    }
}

#[inline(always)]
fn double(bits: u64) -> f64 {
    f64::from_bits(bits)
}

fn on_host(name: &str, format: Format) -> Option<Alu> {
    Some(match (format, name) {
        (Format::F32, "add") => by_row!(|a, b, _, _| single_bits(single(a) + single(b))),
        (Format::F32, "sub") => by_row!(|a, b, _, _| single_bits(single(a) - single(b))),
        (Format::F32, "mul") => by_row!(|a, b, _, _| single_bits(single(a) * single(b))),
        (Format::F32, "div") => by_row!(|a, b, _, _| single_bits(single(a) / single(b))),
        (Format::F32, _) => by_row!(|a, b, c, _| single_bits(single(a).mul_add(single(b), single(c)))),
        (Format::F64, "add") => by_row!(|a, b, _, _| double_bits(double(a) + double(b), &[a, b])),
        (Format::F64, "sub") => by_row!(|a, b, _, _| double_bits(double(a) - double(b), &[a, b])),
        (Format::F64, "mul") => by_row!(|a, b, _, _| double_bits(double(a) * double(b), &[a, b])),
        (Format::F64, "div") => by_lane(|a, b, _, _| double_bits(double(a) / double(b), &[a, b])),
        (Format::F64, _) => {
            by_row!(|a, b, c, _| double_bits(double(a).mul_add(double(b), double(c)), &[a, b, c]))
        }
        _ => return None,
    })
}

impl<'a> Builder<'_, 'a> {
    pub fn float_arithmetic(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        let (format, mut mode) = float_mode(opcode)?;
        mode.round = opcode.take_with(rounding).unwrap_or(Round::Nearest);
        (mode.saturate, mode.relu) = (opcode.take("sat"), opcode.take("relu"));
        let mut plain = mode.round == Round::Nearest && !(mode.flush || mode.saturate || mode.relu);
        let name = opcode.name;
        let (general, count) = match name {
            "add" => (paired!(float::add), 3),
            "sub" => (paired!(float::subtract), 3),
            "mul" => (paired!(float::multiply), 3),
            "div" if format == Format::F32 && opcode.take_any(&["approx", "full"]) == Some("approx") => {
                plain = false;
                (by_lane(float::divide_approximately), 3)
            }
            "div" => (paired!(float::divide), 3),
            _ => (paired!(float::multiply_add), 4),
        };
        let alu = on_host(opcode.name, format).filter(|_| plain).unwrap_or(general);
        self.simple(alu, mode, operands, &[mode.input; 4][..count])
    }

    pub fn float_extreme(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        let (format, mut mode) = float_mode(opcode)?;
        let flag = |set: bool, flag: u8| if set { flag } else { 0 };
        mode.detail = flag(opcode.name == "max", float::MAXIMUM)
            | flag(opcode.take("NaN"), float::PROPAGATE_NAN)
            | flag(opcode.take("xorsign"), float::XOR_SIGN);
        if opcode.take("abs") != (mode.detail & float::XOR_SIGN != 0) {
            return Err(opcode.unsupported());
        }
        let alu = if format == Format::F32 && !mode.flush && mode.detail <= float::MAXIMUM {
            by_lane(|a, b, c, m| match (single(a) < single(b), single(a) > single(b)) {
                (false, false) => float::extreme(a, b, c, m),
                (less, _) if less == (m.detail == float::MAXIMUM) => b,
                _ => a,
            })
        } else {
            paired!(float::extreme)
        };
        self.simple(alu, mode, operands, &[mode.input; 3])
    }

    pub fn float_sign(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        let (_, mode) = float_mode(opcode)?;
        let (alu, count) = match opcode.name {
            "abs" => (paired!(float::absolute), 2),
            "neg" => (paired!(float::negate), 2),
            _ => (paired!(|a, b, _, m| a & m.input_format().sign() | b & !m.input_format().sign()), 3),
        };
        self.simple(alu, mode, operands, &[mode.input; 3][..count])
    }

    pub fn float_function(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        let (format, mut mode) = float_mode(opcode)?;
        let approximate = opcode.take("approx");
        if !approximate {
            mode.round = opcode.take_with(rounding).ok_or_else(|| opcode.unsupported())?;
        }
        let upper_half_only = approximate && mode.flush && format == Format::F64;
        let alu = match opcode.name {
            "rcp" if upper_half_only => by_lane(|a, _, _, m| float::approximate_upper(a, m, f64::recip)),
            "rsqrt" if upper_half_only => {
                by_lane(|a, _, _, m| float::approximate_upper(a, m, |x| x.sqrt().recip()))
            }
            "rcp" => paired!(float::reciprocal),
            "sqrt" => paired!(float::square_root),
            _ if !approximate => return Err(opcode.unsupported()),
            "rsqrt" => paired!(|a, _, _, m| float::approximate(a, m, |x| x.sqrt().recip())),
            "sin" => paired!(|a, _, _, m| float::approximate(a, m, f64::sin)),
            "cos" => paired!(|a, _, _, m| float::approximate(a, m, f64::cos)),
            "lg2" => paired!(|a, _, _, m| float::approximate(a, m, f64::log2)),
            "ex2" => paired!(|a, _, _, m| float::approximate(a, m, f64::exp2)),
            _ => paired!(|a, _, _, m| float::approximate(a, m, f64::tanh)),
        };
        self.simple(alu, mode, operands, &[mode.input; 2])
    }
}
