//! Arithmetic on two or four small integers in one register, as `__vadd4` and its kin use it. Operands
//! with selectors such as `.b3210` are refused.

use crate::decode::compare::comparison;
use crate::decode::function::Builder;
use crate::error::Result;
use crate::ir::{Mode, Op, Width, by_lane};
use crate::number::float::relation;
use crate::syntax::instruction::{Opcode, Operand};
use crate::syntax::types::Type;

/// Applies `op` to each pair of elements, and merges the results or, if `ACCUMULATE` is set, adds them to `c`.
fn each_element(a: u64, b: u64, c: u64, mode: &Mode, op: impl Fn(i128, i128) -> i128) -> u64 {
    let second = if mode.detail & SECOND_IS_SIGNED != 0 { mode.width.mask / 2 + 1 } else { 0 };
    let (second, output) = (Width { sign: second, ..mode.width }, Width::of(mode.output));
    let accumulates = mode.detail & ACCUMULATE != 0;
    (0..32).step_by(mode.input.bits.into()).fold(if accumulates { c } else { 0 }, |total, shift| {
        let value = op(mode.width.value(a >> shift), second.value(b >> shift));
        let value = if mode.saturate { output.saturate(value) } else { value as u64 };
        total.wrapping_add(if accumulates { value } else { (value & output.mask) << shift })
    })
}

/// [`Mode::detail`], above the relations of a comparison.
const ACCUMULATE: u8 = 16;
const SECOND_IS_SIGNED: u8 = 32;

impl<'a> Builder<'_, 'a> {
    pub fn video(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        let (name, count) = opcode.name.split_at(opcode.name.len() - 1);
        let ((&[output, first, second], "vadd" | "vsub" | "vavrg" | "vabsdiff" | "vmin" | "vmax")
        | (&[output @ first, second], "vset")) = (opcode.types(), name)
        else {
            return Err(opcode.unsupported());
        };
        if [output, first, second].iter().any(|ty| !ty.is_integer() || ty.bits != 32) {
            return Err(opcode.unsupported());
        }
        let element = |ty: Type| Type::new(ty.class, if count == "2" { 16 } else { 8 });
        let mut mode =
            Mode { output: element(output), saturate: opcode.take("sat"), ..Mode::of(element(first)) };
        mode.detail =
            (u8::from(opcode.take("add")) * ACCUMULATE) | (u8::from(second.is_signed()) * SECOND_IS_SIGNED);
        let alu = match name {
            "vadd" => by_lane(|a, b, c, m| each_element(a, b, c, m, |x, y| x + y)),
            "vsub" => by_lane(|a, b, c, m| each_element(a, b, c, m, |x, y| x - y)),
            "vavrg" => {
                by_lane(|a, b, c, m| each_element(a, b, c, m, |x, y| (x + y + i128::from(x + y >= 0)) >> 1))
            }
            "vabsdiff" => by_lane(|a, b, c, m| each_element(a, b, c, m, |x, y| (x - y).abs())),
            "vmin" => by_lane(|a, b, c, m| each_element(a, b, c, m, i128::min)),
            "vmax" => by_lane(|a, b, c, m| each_element(a, b, c, m, i128::max)),
            _ => {
                mode.detail |= opcode.take_with(comparison).ok_or_else(|| opcode.unsupported())?.0;
                by_lane(|a, b, c, m| {
                    each_element(a, b, c, m, |x, y| (relation(x as f64, y as f64) & m.detail != 0).into())
                })
            }
        };
        if operands.iter().any(|operand| matches!(operand, Operand::Component(..))) {
            return Err(opcode.unsupported());
        }
        let (output, inputs) = self.operands(operands, &[Type::U32; 4])?;
        self.emit(Op::Alu(alu, mode), &[output], &inputs);
        Ok(())
    }
}
