//! Floating-point instructions in every format, with every modifier.

use crate::ir::{Mode, Width};
use crate::number::exact::Exact;
use crate::number::{Format, Round};

/// [`Mode::detail`] of `min` and `max`.
pub const MAXIMUM: u8 = 1;
pub const PROPAGATE_NAN: u8 = 2;
pub const XOR_SIGN: u8 = 4;

/// [`Mode::detail`] of a comparison: the relations for which it holds.
pub const LESS: u8 = 1;
pub const EQUAL: u8 = 2;
pub const GREATER: u8 = 4;
pub const UNORDERED: u8 = 8;

/// [`Mode::detail`] of a conversion that rounds to a whole number.
pub const INTEGRAL: u8 = 1;

const QUIET_F64: u64 = 1 << 51;

#[inline(always)]
pub fn single(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

#[inline(always)]
pub fn single_bits(value: f32) -> u64 {
    let bits = value.to_bits();
    (if bits & 0x7fff_ffff > 0x7f80_0000 { 0x7fff_ffff } else { bits }) as u64
}

/// Double precision passes an operand's NaN on. Hosts differ in how, so it is done here.
#[inline(always)]
pub fn double_bits(value: f64, operands: &[u64]) -> u64 {
    if value.is_nan() { double_nan(operands) } else { value.to_bits() }
}

#[cold]
fn double_nan(operands: &[u64]) -> u64 {
    operands
        .iter()
        .find(|&&bits| f64::from_bits(bits).is_nan())
        .map_or(Format::F64.nan(), |bits| bits | QUIET_F64)
}

#[inline(always)]
pub fn relation(a: f64, b: f64) -> u8 {
    let ordered = ((a < b) as u8 * LESS) | ((a == b) as u8 * EQUAL) | ((a > b) as u8 * GREATER);
    if ordered == 0 { UNORDERED } else { ordered }
}

/// An input's value, flushed if the instruction says so.
pub fn read(bits: u64, mode: &Mode) -> f64 {
    let format = mode.input_format();
    format.decode(if mode.flush { format.flush(bits) } else { bits })
}

/// Applies `.ftz`, `.sat`, `.satfinite` and `.relu` to a rounded result.
fn finish(bits: u64, mode: &Mode) -> u64 {
    let format = mode.output_format();
    let bits = if mode.flush { format.flush(bits) } else { bits };
    let (sign, magnitude) = (bits & format.sign(), bits & (format.sign() - 1));
    if magnitude > format.infinity() {
        return if mode.saturate { 0 } else { bits };
    }
    if sign != 0 && (mode.saturate || mode.relu) {
        0
    } else if mode.saturate {
        magnitude.min(format.encode(1.0, Round::Nearest))
    } else if mode.finite {
        sign | magnitude.min(format.infinity() - 1)
    } else {
        bits
    }
}

/// Rounds a value computed on the host.
fn write(value: f64, operands: &[u64], mode: &Mode) -> u64 {
    match mode.output_format() {
        Format::F64 => finish(double_bits(value, operands), mode),
        _ if value.is_nan() && mode.saturate => 0,
        format if value.is_nan() => format.nan(),
        _ if value.is_finite() => write_exact(Exact::of(value), mode),
        format => finish(format.encode(value, mode.round), mode),
    }
}

fn write_exact(value: Exact, mode: &Mode) -> u64 {
    let format = mode.output_format();
    let bits = format.round(value, mode.round);
    // A GPU flushes what would be subnormal at full precision, even if it rounds up to a normal here.
    if mode.flush && bits & !format.sign() == format.smallest_normal() {
        let doubled = format.round(Exact { exponent: value.exponent + 1, ..value }, mode.round);
        if doubled & !format.sign() < 2 * format.smallest_normal() {
            return finish(bits & format.sign(), mode);
        }
    }
    finish(bits, mode)
}

/// Applies `op` to a value, or to both halves of a pair.
#[inline(always)]
pub fn elementwise(a: u64, b: u64, c: u64, mode: &Mode, op: fn(u64, u64, u64, &Mode) -> u64) -> u64 {
    if !mode.input.paired {
        return op(a, b, c, mode);
    }
    let (from, to) = (mode.input.bits / 2, mode.output.bits / 2);
    let mask = (1 << to) - 1;
    op(a, b, c, mode) & mask | (op(a >> from, b >> from, c >> from, mode) & mask) << to
}

fn sum(x: f64, y: f64, operands: &[u64], mode: &Mode) -> u64 {
    if x.is_finite() && y.is_finite() {
        write_exact(Exact::of(x).plus(Exact::of(y), mode.round), mode)
    } else {
        write(x + y, operands, mode)
    }
}

pub fn add(a: u64, b: u64, _: u64, mode: &Mode) -> u64 {
    sum(read(a, mode), read(b, mode), &[a, b], mode)
}

pub fn subtract(a: u64, b: u64, _: u64, mode: &Mode) -> u64 {
    sum(read(a, mode), -read(b, mode), &[a, b], mode)
}

pub fn multiply(a: u64, b: u64, _: u64, mode: &Mode) -> u64 {
    let (x, y) = (read(a, mode), read(b, mode));
    if x.is_finite() && y.is_finite() {
        write_exact(Exact::of(x).times(Exact::of(y)), mode)
    } else {
        write(x * y, &[a, b], mode)
    }
}

pub fn multiply_add(a: u64, b: u64, c: u64, mode: &Mode) -> u64 {
    let (x, y, z) = (read(a, mode), read(b, mode), read(c, mode));
    if x.is_finite() && y.is_finite() && z.is_finite() {
        write_exact(Exact::of(x).times(Exact::of(y)).plus(Exact::of(z), mode.round), mode)
    } else {
        write(x.mul_add(y, z), &[a, b, c], mode)
    }
}

fn quotient(x: f64, y: f64, operands: &[u64], mode: &Mode) -> u64 {
    if x.is_finite() && y.is_finite() && y != 0.0 {
        write_exact(Exact::of(x).over(Exact::of(y)), mode)
    } else {
        write(x / y, operands, mode)
    }
}

pub fn divide(a: u64, b: u64, _: u64, mode: &Mode) -> u64 {
    quotient(read(a, mode), read(b, mode), &[a, b], mode)
}

/// `div.approx` multiplies by a reciprocal, which is zero for divisors over 2^126.
pub fn divide_approximately(a: u64, b: u64, _: u64, mode: &Mode) -> u64 {
    let (x, y) = (read(a, mode), read(b, mode));
    write(if y.abs() > 1.0 / f64::from(f32::MIN_POSITIVE) { x * 0f64.copysign(y) } else { x / y }, &[], mode)
}

pub fn reciprocal(a: u64, _: u64, _: u64, mode: &Mode) -> u64 {
    quotient(1.0, read(a, mode), &[a], mode)
}

pub fn square_root(a: u64, _: u64, _: u64, mode: &Mode) -> u64 {
    let x = read(a, mode);
    if x.is_finite() && x > 0.0 {
        write_exact(Exact::of(x).root(), mode)
    } else {
        write(x.sqrt(), &[a], mode)
    }
}

/// An approximate instruction gives the rounded true value here, which is within its documented error.
pub fn approximate(a: u64, mode: &Mode, function: fn(f64) -> f64) -> u64 {
    write(function(read(a, mode)), &[a], mode)
}

/// The `.approx.ftz.f64` instructions read and write only the upper 32 bits.
pub fn approximate_upper(a: u64, mode: &Mode, function: fn(f64) -> f64) -> u64 {
    const UPPER: u64 = 0xffff_ffff << 32;
    let value = function(read(a & UPPER, mode));
    if value.is_nan() { 0x7fff_ffff << 32 } else { Format::F64.flush(value.to_bits()) & UPPER }
}

fn with_sign(a: u64, mode: &Mode, sign: fn(u64, u64) -> u64) -> u64 {
    let format = mode.input_format();
    if format.decode(a).is_nan() {
        return if format == Format::F64 { a | QUIET_F64 } else { format.nan() };
    }
    sign(if mode.flush { format.flush(a) } else { a }, format.sign())
}

pub fn absolute(a: u64, _: u64, _: u64, mode: &Mode) -> u64 {
    with_sign(a, mode, |bits, sign| bits & !sign)
}

pub fn negate(a: u64, _: u64, _: u64, mode: &Mode) -> u64 {
    with_sign(a, mode, |bits, sign| bits ^ sign)
}

/// `min` and `max`. Negative zero is less than positive zero.
pub fn extreme(a: u64, b: u64, _: u64, mode: &Mode) -> u64 {
    let (mut x, mut y) = (read(a, mode), read(b, mode));
    let negative = (a ^ b) & mode.input_format().sign() != 0;
    if mode.detail & XOR_SIGN != 0 {
        (x, y) = (x.abs(), y.abs());
    }
    let value = match (x.is_nan(), y.is_nan()) {
        (true, _) | (_, true) if mode.detail & PROPAGATE_NAN != 0 => f64::NAN,
        (true, _) => y,
        (_, true) => x,
        _ if x.total_cmp(&y).is_lt() == (mode.detail & MAXIMUM != 0) => y,
        _ => x,
    };
    write(if mode.detail & XOR_SIGN != 0 && negative { -value } else { value }, &[b, a], mode)
}

fn whole(value: f64, round: Round) -> f64 {
    match round {
        Round::Nearest => value.round_ties_even(),

        Round::Zero => value.trunc(),
        Round::Down => value.floor(),
        Round::Up => value.ceil(),
    }
}

/// In a conversion, `.ftz` touches only single precision, and GPUs ignore it on the way to `f16`.
fn read_for_conversion(a: u64, mode: &Mode) -> f64 {
    let flush = mode.flush && mode.input_format() == Format::F32 && mode.output_format() != Format::F16;
    read(a, &Mode { flush, ..*mode })
}

pub fn float_to_float(a: u64, _: u64, _: u64, mode: &Mode) -> u64 {
    let value = read_for_conversion(a, mode);
    let (from, to) = (mode.input_format(), mode.output_format());
    if value.is_nan() && !mode.saturate && (from == Format::F64 || to == Format::F64) {
        return convert_nan(if mode.flush && from == Format::F32 { from.nan() } else { a }, from, to);
    }
    let value = if mode.detail == INTEGRAL { whole(value, mode.round) } else { value };
    let bits = write(value, &[], &Mode { flush: mode.flush && to == Format::F32, ..*mode });
    if to == Format::Tf32 { bits << 13 } else { bits }
}

/// Conversions to and from double precision keep a NaN's sign and the top of its payload.
fn convert_nan(bits: u64, from: Format, to: Format) -> u64 {
    let payload = (bits & (from.smallest_normal() - 1)) << (64 - from.smallest_normal().ilog2());
    let sign = if bits & from.sign() == 0 { 0 } else { to.sign() };
    sign | to.infinity() | (payload | 1 << 63) >> (64 - to.smallest_normal().ilog2())
}

/// `cvt.rna.tf32.f32`. GPUs do it in integer arithmetic, which shows in what becomes of a NaN.
pub fn round_away_to_tf32(a: u64, _: u64, _: u64, mode: &Mode) -> u64 {
    const LAST_PLACE: u64 = 1 << 13;
    let rounded = a.wrapping_add(if single(a).is_finite() { LAST_PLACE / 2 } else { 0 }) & !(LAST_PLACE - 1);
    if mode.finite && !single(rounded).is_finite() { rounded - LAST_PLACE } else { rounded }
}

/// Converts two values into a pair; the first goes into the upper half.
pub fn floats_to_pair(a: u64, b: u64, _: u64, mode: &Mode) -> u64 {
    float_to_float(a, 0, 0, mode) << (mode.output.bits / 2) | float_to_float(b, 0, 0, mode)
}

pub fn float_to_integer(a: u64, _: u64, _: u64, mode: &Mode) -> u64 {
    let (value, width) = (read_for_conversion(a, mode), Width::of(mode.output));
    if value.is_nan() && (mode.input.bits == 64 || mode.output.bits == 64) {
        return width.extend(1 << (mode.output.bits - 1));
    }
    width.saturate(whole(value, mode.round) as i128)
}

pub fn integer_to_float(a: u64, _: u64, _: u64, mode: &Mode) -> u64 {
    write_exact(Exact::of_integer(mode.width.value(a)), mode)
}
