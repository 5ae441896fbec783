//! Instructions that involve other threads of a warp or a block.

use crate::atomic::{Operation, Operator};
use crate::decode::function::Builder;
use crate::decode::operand::{exactly, wrong_count};
use crate::error::Result;
use crate::ir::{Barrier, Collective, Op, Shuffle, Slot, Special};
use crate::syntax::instruction::{Opcode, Operand};
use crate::syntax::types::Type;

const U32: Type = Type::U32;

impl<'a> Builder<'_, 'a> {
    pub fn barrier(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        if opcode.take("warp") {
            opcode.take_any(&["sync"]).ok_or_else(|| opcode.unsupported())?;
            let [members] = exactly(operands)?;
            let members = self.input(members, U32)?;
            self.emit(Op::Collective(Collective::Sync), &[], &[members]);
            return Ok(());
        }
        opcode.take("cta");
        opcode.take("aligned");
        let barrier =
            match (opcode.take_any(&["sync", "arrive", "red"]), opcode.take_any(&["popc", "and", "or"])) {
                (Some("sync"), None) => Barrier::Sync,
                (Some("arrive"), None) => Barrier::Arrive,
                (Some("red"), Some("popc")) => Barrier::Count,
                (Some("red"), Some("and")) => Barrier::All,
                (Some("red"), Some("or")) => Barrier::Any,
                _ => return Err(opcode.unsupported()),
            };
        opcode.finish()?;
        let (output, rest, vote) = match (barrier, operands) {
            (Barrier::Sync | Barrier::Arrive, rest) => (Slot::DISCARD, rest, Slot::TRUE),
            (_, [output, rest @ .., vote]) => {
                let ty = if barrier == Barrier::Count { U32 } else { Type::PREDICATE };
                (self.output(output, ty)?, rest, self.predicate(vote)?)
            }
            _ => return Err(wrong_count(3, operands.len())),
        };
        let inputs = match rest {
            [number] => [self.input(number, U32)?, Slot::ZERO, vote],
            [number, threads] => [self.input(number, U32)?, self.input(threads, U32)?, vote],
            _ => return Err(wrong_count(operands.len() - rest.len() + 1, operands.len())),
        };
        self.emit(Op::Barrier(barrier), &[output], &inputs);
        Ok(())
    }

    /// Splits off the member mask. The forms from before `.sync` involve whichever lanes are active.
    fn members<'o>(
        &mut self,
        opcode: &mut Opcode<'a>,
        operands: &'o [Operand<'a>],
    ) -> Result<(Slot, &'o [Operand<'a>])> {
        match operands {
            [rest @ .., members] if opcode.take("sync") => Ok((self.input(members, U32)?, rest)),
            _ => {
                let active = self.scopes.fresh(U32).slot;
                self.emit(Op::Special(Special::ActiveMask), &[active], &[]);
                Ok((active, operands))
            }
        }
    }

    pub fn shuffle(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        let ty = opcode.ty()?;
        let shuffle = match opcode.take_any(&["up", "down", "bfly", "idx"]).filter(|_| ty.bits == 32) {
            None => return Err(opcode.unsupported()),
            Some("up") => Shuffle::Up,
            Some("down") => Shuffle::Down,
            Some("bfly") => Shuffle::Butterfly,
            Some(_) => Shuffle::Index,
        };
        let (members, operands) = self.members(opcode, operands)?;
        let [output, value, source, segment] = exactly(operands)?;
        let inputs = [members, self.input(value, ty)?, self.input(source, U32)?, self.input(segment, U32)?];
        let outputs = self.output_and_predicate(output, ty)?;
        self.emit(Op::Collective(Collective::Shuffle(shuffle)), &outputs, &inputs);
        Ok(())
    }

    pub fn vote(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        let (vote, ty) = match opcode.take_any(&["all", "any", "uni", "ballot"]) {
            None => return Err(opcode.unsupported()),
            Some("all") => (Collective::All, Type::PREDICATE),
            Some("any") => (Collective::Any, Type::PREDICATE),
            Some("uni") => (Collective::Uniform, Type::PREDICATE),
            Some(_) => (Collective::Ballot, U32),
        };
        let (members, operands) = self.members(opcode, operands)?;
        let (output, [value, ..]) = self.operands(operands, &[ty, Type::PREDICATE])?;
        self.emit(Op::Collective(vote), &[output], &[members, value]);
        Ok(())
    }

    /// `match` and `redux`.
    pub fn combine_lanes(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        let ty = opcode.ty()?;
        let collective = opcode.take_with(|name| match name {
            _ if !ty.is_integer() => None,
            "any" => Some(Collective::MatchAny(ty)),
            "all" => Some(Collective::MatchAll(ty)),
            _ => Operation::new(Operator::parse(name)?, ty).map(Collective::Reduce),
        });
        let collective = collective.ok_or_else(|| opcode.unsupported())?;
        let (members, operands) = self.members(opcode, operands)?;
        let [output, value] = exactly(operands)?;
        let (outputs, value) = (self.output_and_predicate(output, U32)?, self.input(value, ty)?);
        self.emit(Op::Collective(collective), &outputs, &[members, value]);
        Ok(())
    }

    pub fn elect(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        let (members, operands) = self.members(opcode, operands)?;
        let [output] = exactly(operands)?;
        let outputs = self.output_and_predicate(output, U32)?;
        self.emit(Op::Collective(Collective::Elect), &outputs, &[members]);
        Ok(())
    }

    pub fn active_mask(&mut self, _: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        let (output, _) = self.operands(operands, &[U32])?;
        self.emit(Op::Special(Special::ActiveMask), &[output], &[]);
        Ok(())
    }
}
