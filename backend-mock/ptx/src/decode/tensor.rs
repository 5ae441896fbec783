//! `mma.sync` in its `m16n8` shapes.

use crate::decode::function::Builder;
use crate::decode::operand::{elements, exactly};
use crate::error::Result;
use crate::ir::{Collective, Mma, Op, Slot};
use crate::number::Format;
use crate::syntax::instruction::{Opcode, Operand};
use crate::syntax::types::Type;

impl<'a> Builder<'_, 'a> {
    pub fn multiply_matrices(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        let depth = opcode.take_with(|name| name.strip_prefix("m16n8k")?.parse::<u8>().ok());
        let is_usual = ["sync", "aligned", "row", "col"].iter().all(|name| opcode.take(name));
        let (saturates, accumulator) = (opcode.take("satfinite"), opcode.take_with(Type::parse));
        let (Some(depth), true, &[sum, a, b]) = (depth, is_usual, opcode.types()) else {
            return Err(opcode.unsupported());
        };
        let types_fit = match (sum.format(), a.format()) {
            (None, None) => sum.is_signed() && sum.bits == 32 && a.bits == 8 && b.bits == 8,
            (Some(Format::F32), Some(Format::F16 | Format::Bf16 | Format::Tf32))
            | (Some(Format::F16), Some(Format::F16)) => a == b,
            _ => false,
        };
        // A lane holds one or two registers of B, and twice as many of A.
        let bits = usize::from(depth) * usize::from(a.bits);
        if !types_fit || sum.paired || a.paired || accumulator != Some(sum) || !matches!(bits, 128 | 256) {
            return Err(opcode.unsupported());
        }
        let ([d, left, right, c], sums) = (exactly(operands)?, usize::from(sum.bits / 8));
        let mut inputs = [Slot::ZERO; 5];
        for (first, operand, count, ty) in
            [(0, left, bits / 64, Type::U32), (2, right, bits / 128, Type::U32), (3, c, sums, sum)]
        {
            let ty = if ty.bits == 32 { ty } else { Type::U32 };
            for (index, pair) in elements(operand, count)?.chunks(2).enumerate() {
                let pair =
                    pair.iter().map(|register| self.input(register, ty)).collect::<Result<Vec<_>>>()?;
                inputs[first + index] = self.join(&pair, 32);
            }
        }
        let outputs = elements(d, sums)?
            .iter()
            .map(|register| self.output(register, Type::U32))
            .collect::<Result<Vec<_>>>()?;
        // The vote brings the lanes together.
        let all = self.linker.constant(u32::MAX.into());
        self.emit(Op::Collective(Collective::Ballot), &[Slot::DISCARD], &[all, Slot::TRUE]);
        self.emit(Op::Mma(Mma { depth, a, b, sum, saturates }), &outputs, &inputs);
        Ok(())
    }
}
