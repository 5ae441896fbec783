//! Integer and bitwise instructions.

use crate::decode::function::{ADD, Builder};
use crate::decode::operand::{integer_constant, wrong_count};
use crate::error::Result;
use crate::ir::{Alu, Logic, Mode, Op, Slot, by_lane, by_row};
use crate::number::float::elementwise;
use crate::number::integer;
use crate::syntax::instruction::{Opcode, Operand};
use crate::syntax::types::{Class, Type};

const U32: Type = Type::U32;
const S32: Type = Type::new(Class::Signed, 32);

const SUBTRACT: Alu = by_row!(|a, b, _, _| a.wrapping_sub(b));
const MULTIPLY_ADD: Alu = by_row!(|a, b, c, _| a.wrapping_mul(b).wrapping_add(c));
const SATURATING_ADD: Alu = by_lane(|a, b, _, m| m.width.saturate(m.width.value(a) + m.width.value(b)));

fn integer_type(opcode: &Opcode<'_>) -> Result<Type> {
    let ty = opcode.ty()?;
    if ty.is_integer() && ty.bits >= 16 { Ok(ty) } else { Err(opcode.unsupported()) }
}

/// The type, if it is a pair of 16-bit integers.
fn integer_pair(opcode: &Opcode<'_>) -> Option<Type> {
    opcode.ty().ok().filter(|ty| ty.paired && ty.format().is_none())
}

impl<'a> Builder<'_, 'a> {
    pub fn sum(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        if let Some(ty) = integer_pair(opcode).filter(|_| opcode.name == "add") {
            let alu = by_lane(|a, b, c, m| elementwise(a, b, c, m, |a, b, _, _| a.wrapping_add(b)));
            return self.simple(alu, Mode::of(ty), operands, &[ty; 3]);
        }
        let ty = integer_type(opcode)?;
        let subtracts = opcode.name.as_bytes()[0] == b's';
        let (carry_in, carry_out) = (opcode.name.len() == 4, opcode.take("cc"));
        if carry_in || carry_out {
            let (output, [a, b, ..]) = self.operands(operands, &[ty; 3])?;
            self.sum_with_carry(ty, subtracts, [carry_in, carry_out], output, [a, b]);
            return Ok(());
        }
        let alu = match (subtracts, ty == S32 && opcode.take("sat")) {
            (false, false) => ADD,
            (true, false) => SUBTRACT,
            (false, true) => SATURATING_ADD,
            (true, true) => by_lane(|a, b, _, m| m.width.saturate(m.width.value(a) - m.width.value(b))),
        };
        self.simple(alu, Mode::of(ty), operands, &[ty; 3])
    }

    /// The flag is the hardware's: a subtraction adds the complement, so it sets the flag unless it borrows.
    fn sum_with_carry(
        &mut self,
        ty: Type,
        subtracts: bool,
        carries: [bool; 2],
        output: Slot,
        [a, b]: [Slot; 2],
    ) {
        let mode = Mode::of(Type::new(Class::Unsigned, ty.bits));
        let b = if subtracts { self.compute(by_lane(|b, _, _, _| !b), &[b]) } else { b };
        let inputs = [a, b, if carries[0] { self.carry } else { self.linker.constant(subtracts.into()) }];
        let sum = self.compute(by_lane(|a, b, c, _| a.wrapping_add(b).wrapping_add(c & 1)), &inputs);
        if carries[1] {
            let carry = by_lane(|a, b, c, m| {
                ((m.width.value(a) + m.width.value(b) + i128::from(c & 1)) >> m.input.bits) as u64
            });
            self.emit(Op::Alu(carry, mode), &[self.carry], &inputs);
        }
        self.emit_copy(output, sum);
    }

    pub fn product(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        let ty = integer_type(opcode)?;
        let (adds, narrow) = (opcode.name.as_bytes()[1] == b'a', opcode.name.len() == 5);
        let part = opcode.take_any(&["lo", "wide", "hi"]).ok_or_else(|| opcode.unsupported())?;
        let (alu, result) = match part {
            "lo" | "hi" if narrow && ty.bits == 32 => {
                (by_lane(|a, b, c, m| integer::multiply_24(a, b, m).wrapping_add(c)), ty)
            }
            _ if narrow => return Err(opcode.unsupported()),
            "lo" => (MULTIPLY_ADD, ty),
            "hi" => (by_lane(|a, b, c, m| integer::multiply_high(a, b, m).wrapping_add(c)), ty),
            _ if ty.bits == 64 => return Err(opcode.unsupported()),
            _ => (
                by_row!(|a, b, c, m| m.width.extend(a).wrapping_mul(m.width.extend(b)).wrapping_add(c)),
                Type::new(ty.class, 2 * ty.bits),
            ),
        };
        let op = Op::Alu(alu, Mode::of(ty).with_detail(if narrow && part == "hi" { 16 } else { 0 }));
        let (output, [a, b, c, _]) =
            self.operands(operands, &[result, ty, ty, result][..3 + usize::from(adds)])?;
        let carries = [opcode.name == "madc", adds && opcode.take("cc")];
        if carries[0] || carries[1] {
            let product = self.temporary(op, &[a, b]);
            self.sum_with_carry(result, false, carries, output, [product, c]);
        } else if adds && result == S32 && opcode.take("sat") {
            let product = self.temporary(op, &[a, b]);
            self.emit(Op::Alu(SATURATING_ADD, Mode::of(S32)), &[output], &[product, c]);
        } else {
            self.emit(op, &[output], &[a, b, c]);
        }
        Ok(())
    }

    pub fn logic(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        let ty = if opcode.ty()?.is_predicate() { Type::PREDICATE } else { integer_type(opcode)? };
        let (logic, alu, count) = match opcode.name {
            "and" => (Logic::And, by_row!(|a, b, _, _| a & b), 3),
            "or" => (Logic::Or, by_row!(|a, b, _, _| a | b), 3),
            "xor" => (Logic::Xor, by_row!(|a, b, _, _| a ^ b), 3),
            _ => (Logic::Xor, by_row!(|a, _, _, _| !a), 2),
        };
        let (output, [a, b, ..]) = self.operands(operands, &[ty; 3][..count])?;
        if ty.is_predicate() {
            self.emit(Op::Logic(logic), &[output], &[a, if count == 2 { Slot::TRUE } else { b }]);
        } else {
            self.emit(Op::Alu(alu, Mode::of(ty)), &[output], &[a, b]);
        }
        Ok(())
    }

    pub fn integer(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        let ty = integer_type(opcode)?;
        let (alu, types): (_, &[Type]) = match opcode.name {
            "shl" => (by_row!(|a, b, _, _| if b as u32 >= 64 { 0 } else { a << (b & 63) }), &[ty, ty, U32]),
            "shr" if ty.is_signed() => (
                by_row!(|a, b, _, m| (m.width.extend(a) as i64 >> if b as u32 >= 64 { 63 } else { b & 63 })
                    as u64),
                &[ty, ty, U32],
            ),
            "shr" => (
                by_row!(|a, b, _, m| if b as u32 >= 64 { 0 } else { (a & m.width.mask) >> (b & 63) }),
                &[ty, ty, U32],
            ),
            "div" => (by_lane(integer::divide), &[ty; 3]),
            "rem" => (by_lane(integer::remainder), &[ty; 3]),
            "abs" => (by_lane(|a, _, _, m| m.width.value(a).unsigned_abs() as u64), &[ty; 2]),
            "neg" => (by_row!(|a, _, _, _| a.wrapping_neg()), &[ty; 2]),
            "cnot" => (by_lane(|a, _, _, m| (a & m.width.mask == 0).into()), &[ty; 2]),
            _ => (by_lane(|a, b, c, m| m.width.key(a).abs_diff(m.width.key(b)).wrapping_add(c)), &[ty; 4]),
        };
        self.simple(alu, Mode::of(ty), operands, types)
    }

    pub fn integer_extreme(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        const EXTREME: Alu =
            by_row!(|a, b, _, m| if (m.width.key(a) < m.width.key(b)) == (m.detail == 0) { a } else { b });
        let ty = integer_pair(opcode).map_or_else(|| integer_type(opcode), Ok)?;
        let mode =
            Mode { relu: opcode.take("relu"), ..Mode::of(ty).with_detail((opcode.name == "max").into()) };
        let general = by_lane(|a, b, c, m| {
            elementwise(a, b, c, m, |a, b, c, m| match (EXTREME.lane)(a, b, c, m) {
                value if m.relu && value & m.width.sign != 0 => 0,
                value => value,
            })
        });
        self.simple(if ty.paired || mode.relu { general } else { EXTREME }, mode, operands, &[ty; 3])
    }

    pub fn bit_operation(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        let ty = integer_type(opcode)?;
        let (mut mode, mut operands) = (Mode::of(ty), operands);
        let (alu, types): (_, &[Type]) = match opcode.name {
            "popc" => (by_lane(|a, _, _, m| (a & m.width.mask).count_ones().into()), &[U32, ty]),
            "clz" => (
                by_lane(|a, _, _, m| ((a & m.width.mask).leading_zeros() + m.width.bits() - 64).into()),
                &[U32, ty],
            ),
            "brev" => (by_lane(|a, _, _, m| a.reverse_bits() >> (64 - m.input.bits)), &[ty; 2]),
            "bfind" => {
                mode.detail = opcode.take("shiftamt").into();
                (by_lane(integer::find_leading), &[U32, ty])
            }
            "bfe" => (by_lane(integer::extract_field), &[ty, ty, U32, U32]),
            "bfi" => {
                let (output, [field, base, position, length]) =
                    self.operands(operands, &[ty, ty, ty, U32, U32])?;
                let place = self.compute(by_lane(|a, b, _, _| a & 0xff | b << 8), &[position, length]);
                self.emit(Op::Alu(by_lane(integer::insert_field), mode), &[output], &[field, base, place]);
                return Ok(());
            }
            _ if ty.bits != 32 => return Err(opcode.unsupported()),
            "fns" => (by_lane(integer::find_nth_set), &[ty; 4]),
            "lop3" => {
                let (table, rest) = operands.split_last().ok_or_else(|| wrong_count(5, 0))?;
                (mode.detail, operands) = (integer_constant(table)? as u8, rest);
                (by_lane(integer::lookup), &[ty; 4])
            }
            "prmt" => match opcode
                .take_with(|name| integer::PERMUTATIONS.iter().position(|entry| entry.0 == name))
            {
                None => (by_lane(integer::permute), &[ty; 4]),
                Some(index) => {
                    mode.detail = index as u8;
                    let alu = by_lane(|a, b, c, m| {
                        integer::permute(
                            a,
                            b,
                            integer::PERMUTATIONS[usize::from(m.detail)].1[c as usize & 3].into(),
                            m,
                        )
                    });
                    (alu, &[ty; 4])
                }
            },
            name => {
                let limit = opcode.take_any(&["clamp", "wrap"]).ok_or_else(|| opcode.unsupported())?;
                mode.detail = (limit == "clamp").into();
                match name {
                    "bmsk" => (by_lane(integer::bit_mask), &[ty; 3]),
                    "szext" => (by_lane(integer::extend_from), &[ty; 3]),
                    _ if opcode.take("l") => (
                        by_lane(|a, b, c, m| (b << 32 | a & m.width.mask) << integer::bit_count(c, m) >> 32),
                        &[ty; 4],
                    ),
                    _ if opcode.take("r") => (
                        by_lane(|a, b, c, m| (b << 32 | a & m.width.mask) >> integer::bit_count(c, m)),
                        &[ty; 4],
                    ),
                    _ => return Err(opcode.unsupported()),
                }
            }
        };
        self.simple(alu, mode, operands, types)
    }

    pub fn dot_product(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        let &[a @ (U32 | S32), b @ (U32 | S32)] = opcode.types() else { return Err(opcode.unsupported()) };
        let (bits, first_bit) = match (opcode.name, opcode.take_any(&["lo", "hi"])) {
            ("dp4a", None) => (8, 0),
            ("dp2a", Some(half)) => (16, if half == "hi" { 16 } else { 0 }),
            _ => return Err(opcode.unsupported()),
        };
        let mode =
            Mode { output: Type::new(b.class, 8), detail: first_bit, ..Mode::of(Type::new(a.class, bits)) };
        self.simple(by_lane(integer::dot_product), mode, operands, &[U32; 4])
    }
}
