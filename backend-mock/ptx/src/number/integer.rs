//! The integer instructions that take more than a line.

use crate::ir::Mode;

/// The upper half of a product.
pub fn multiply_high(a: u64, b: u64, mode: &Mode) -> u64 {
    (mode.width.value(a).wrapping_mul(mode.width.value(b)) >> mode.input.bits) as u64
}

/// The 48-bit product of `mul24`, shifted down by `detail`.
pub fn multiply_24(a: u64, b: u64, mode: &Mode) -> u64 {
    let sign = mode.width.sign >> 8;
    let extend = |value: u64| ((value & 0xff_ffff) ^ sign).wrapping_sub(sign) as i64;
    ((extend(a) * extend(b)) >> mode.detail) as u64
}

/// PTX leaves division by zero open; GPUs give all ones.
pub fn divide(a: u64, b: u64, _: u64, mode: &Mode) -> u64 {
    match (mode.width.extend(a), mode.width.extend(b)) {
        (_, 0) => u64::MAX,
        (a, b) if mode.width.sign == 0 => a / b,
        (a, b) => (a as i64).wrapping_div(b as i64) as u64,
    }
}

pub fn remainder(a: u64, b: u64, _: u64, mode: &Mode) -> u64 {
    match (mode.width.extend(a), mode.width.extend(b)) {
        (_, 0) => u64::MAX,
        (a, b) if mode.width.sign == 0 => a % b,
        (a, b) => (a as i64).wrapping_rem(b as i64) as u64,
    }
}

/// `bfind`; `detail` asks for the shift that brings the bit to the top.
pub fn find_leading(a: u64, _: u64, _: u64, mode: &Mode) -> u64 {
    let magnitude = if a & mode.width.sign != 0 { !a } else { a } & mode.width.mask;
    match magnitude.checked_ilog2() {
        None => u64::MAX,
        Some(position) if mode.detail != 0 => (mode.width.bits() - 1 - position).into(),
        Some(position) => position.into(),
    }
}

/// `fns`: the `offset`-th set bit from `base`.
pub fn find_nth_set(mask: u64, base: u64, offset: u64, _: &Mode) -> u64 {
    let (base, offset) = (base as u32, offset as i32);
    let is_set = |position: &u32| mask >> position & 1 != 0;
    let skip = offset.unsigned_abs().saturating_sub(1) as usize;
    let found = match offset {
        _ if base >= 32 => None,
        0 => Some(base).filter(is_set),
        1.. => (base..32).filter(is_set).nth(skip),
        _ => (0..=base).rev().filter(is_set).nth(skip),
    };
    found.unwrap_or(u32::MAX).into()
}

fn low_bits(count: u64) -> u64 {
    if count >= 64 { u64::MAX } else { (1 << count) - 1 }
}

/// `bfe`.
pub fn extract_field(a: u64, position: u64, length: u64, mode: &Mode) -> u64 {
    let (position, length) = (position & 0xff, length & 0xff);
    let field = (mode.width.value(a) >> position.min(127)) as u64 & low_bits(length);
    let negative = mode.width.sign != 0 && (1..64).contains(&length) && field >> (length - 1) != 0;
    if negative { field | !low_bits(length) } else { field }
}

/// `bfi`, with the position in the low byte of `place` and the length in the next.
pub fn insert_field(field: u64, base: u64, place: u64, _: &Mode) -> u64 {
    let (position, length) = (place as u32 & 0xff, place >> 8 & 0xff);
    let mask = low_bits(length).unbounded_shl(position);
    base & !mask | field.unbounded_shl(position) & mask
}

/// A count of bits under `.clamp` (`detail` 1) or `.wrap`.
pub fn bit_count(count: u64, mode: &Mode) -> u64 {
    if mode.detail != 0 { (count as u32).min(32).into() } else { count & 31 }
}

/// `bmsk`.
pub fn bit_mask(position: u64, length: u64, _: u64, mode: &Mode) -> u64 {
    low_bits(bit_count(length, mode)) << bit_count(position, mode)
}

/// `szext`.
pub fn extend_from(a: u64, length: u64, _: u64, mode: &Mode) -> u64 {
    extract_field(a, 0, bit_count(length, mode), mode)
}

/// `lop3`, with the truth table in `detail`.
pub fn lookup(a: u64, b: u64, c: u64, mode: &Mode) -> u64 {
    let pick = |value: u64, wanted: u8| if wanted != 0 { value } else { !value };
    let rows = (0..8).filter(|row| mode.detail >> row & 1 != 0);
    rows.fold(0, |result, row| result | pick(a, row & 4) & pick(b, row & 2) & pick(c, row & 1))
}

/// `prmt` in its default mode.
pub fn permute(a: u64, b: u64, selectors: u64, _: &Mode) -> u64 {
    let bytes = b << 32 | a & 0xffff_ffff;
    let (mut result, mut index) = (0, 0);
    while index < 4 {
        let selector = selectors >> (4 * index);
        let byte = bytes >> (8 * (selector & 7)) & 0xff;
        result |= if selector & 8 == 0 { byte } else { (byte >> 7) * 0xff } << (8 * index);
        index += 1;
    }
    result
}

/// The other modes of `prmt`, each as four selectors of the default mode.
pub const PERMUTATIONS: [(&str, [u16; 4]); 6] = [
    ("f4e", [0x3210, 0x4321, 0x5432, 0x6543]),
    ("b4e", [0x5670, 0x6701, 0x7012, 0x0123]),
    ("rc8", [0x0000, 0x1111, 0x2222, 0x3333]),
    ("ecl", [0x3210, 0x3211, 0x3222, 0x3333]),
    ("ecr", [0x0000, 0x1110, 0x2210, 0x3210]),
    ("rc16", [0x1010, 0x3232, 0x1010, 0x3232]),
];

/// `dp4a` and `dp2a`: the elements of `a` (`input`) times the bytes of `b` (`output`) from bit `detail`.
pub fn dot_product(a: u64, b: u64, c: u64, mode: &Mode) -> u64 {
    let bytes = crate::ir::Width::of(mode.output);
    (0..32 / mode.input.bits).fold(c, |sum, index| {
        let (x, y) = (a >> (index * mode.input.bits), b >> (mode.detail + 8 * index));
        sum.wrapping_add(mode.width.extend(x).wrapping_mul(bytes.extend(y)))
    })
}
