//! Branches, calls and returns.

use crate::decode::compare::IS_EQUAL;
use crate::decode::function::Builder;
use crate::decode::operand::exactly;
use crate::decode::scope::Local;
use crate::error::{Error, Result, excerpt};
use crate::index::Symbol;
use crate::ir::{Call, Callee, Logic, Mode, Op, Slot, Span};
use crate::syntax::instruction::{Opcode, Operand};
use crate::syntax::lexer::Literal;
use crate::syntax::types::Type;

pub fn undefined_function(name: &str) -> Error {
    Error::unsupported(format!("a call to `{}`, which the module does not define", excerpt(name)))
}

impl<'a> Builder<'_, 'a> {
    pub fn branch(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        opcode.take("uni");
        let &[Operand::Name(label)] = operands else { return Err(Error::malformed("expected one label")) };
        self.emit_jump(self.guard, label);
        Ok(())
    }

    pub fn branch_indexed(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        opcode.take("uni");
        opcode.take("idx");
        let [index, table] = exactly(operands)?;
        let table = if let &Operand::Name(table) = table { self.scopes.find(table) } else { None };
        let Some(Local::BranchTargets(labels)) = table else {
            return Err(Error::malformed("expected the name of a `.branchtargets` list"));
        };
        let index = self.input(index, Type::U32)?;
        for (number, label) in labels.iter().enumerate() {
            let number = self.linker.constant(number as u64);
            let chosen = self.temporary(Op::Test(IS_EQUAL, Mode::of(Type::U32), false), &[index, number]);
            let taken = self.temporary(Op::Logic(Logic::And), &[chosen, self.guard]);
            self.emit_jump(taken, label);
        }
        self.emit(Op::Trap, &[], &[]);
        Ok(())
    }

    pub fn stop(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        opcode.take("uni");
        let [] = exactly(operands)?;
        match opcode.name {
            "ret" => self.leave(),
            "exit" => self.emit(Op::Exit, &[], &[]),
            _ => self.emit(Op::Trap, &[], &[]),
        }
        Ok(())
    }

    pub fn leave(&mut self) {
        for (register, span) in self.register_results.clone() {
            self.store_in_frame(register, &span);
        }
        self.emit(if self.is_kernel { Op::Exit } else { Op::Return }, &[], &[]);
    }

    pub fn sleep(&mut self, _: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        let [time] = exactly(operands)?;
        let time = self.input(time, Type::U32)?;
        self.emit(Op::Sleep, &[], &[time]);
        Ok(())
    }

    pub fn call(&mut self, opcode: &mut Opcode<'a>, operands: &[Operand<'a>]) -> Result<()> {
        opcode.take("uni");
        let (results, rest) = match operands {
            [Operand::List(results), rest @ ..] => (&results[..], rest),
            rest => (&[][..], rest),
        };
        let (name, arguments) = match rest {
            [Operand::Name(name)] | [Operand::Name(name), Operand::Name(_)] => (*name, &[][..]),
            [Operand::Name(name), Operand::List(arguments)]
            | [Operand::Name(name), Operand::List(arguments), Operand::Name(_)] => (*name, &arguments[..]),
            _ => return Err(Error::malformed("expected `(results), function, (arguments)`")),
        };
        let (callee, target) = self.callee(name)?;

        let mut call = Call { callee, arguments: Vec::new(), results: Vec::new() };
        for argument in arguments {
            let (span, register) = self.passed(argument)?;
            if let Some(register) = register {
                self.store_in_frame(register, &span);
            }
            call.arguments.push(span);
        }
        let results = results.iter().map(|result| self.passed(result)).collect::<Result<Vec<_>>>()?;
        call.results = results.iter().map(|(span, _)| span.clone()).collect();
        self.emit(Op::Call(self.linker.program.calls.len() as u32), &[], &[target]);
        self.linker.program.calls.push(call);
        for (span, register) in results {
            match register {
                Some(register) if register.is_constant() => {
                    return Err(Error::malformed("a result cannot be a constant"));
                }
                Some(register) => self.load_from_frame(register, &span),
                None => {}
            }
        }
        Ok(())
    }

    fn callee(&mut self, name: &'a str) -> Result<(Callee, Slot)> {
        let index = self.linker.index;
        let (None, Some(&Symbol::Function(id))) = (self.scopes.find(name), index.symbols.get(name)) else {
            self.linker.calls_indirectly = true;
            return Ok((Callee::Indirect, self.input(&Operand::Name(name), Type::U64)?));
        };
        let function = &index.functions[id];
        let callee = match (name, function.definition) {
            _ if function.is_kernel => return Err(Error::malformed("a kernel cannot be called")),
            (_, Some(_)) => {
                self.linker.called.push(id);
                Callee::Direct(id)
            }
            ("vprintf", None) => Callee::Printf,
            ("__assertfail", None) => Callee::AssertFail,
            _ => return Err(undefined_function(name)),
        };
        Ok((callee, Slot::ZERO))
    }

    /// Where an argument or a result lies in the frame. A register or a constant gets a place of its own.
    fn passed(&mut self, operand: &Operand<'a>) -> Result<(Span, Option<Slot>)> {
        let local = if let &Operand::Name(name) = operand { self.scopes.find(name) } else { None };
        let (slot, size) = match (local, operand) {
            (Some(Local::Frame { offset, size }), _) => {
                return Ok((offset as usize..(offset + size) as usize, None));
            }
            (Some(Local::Register(register)), _) if (8..=64).contains(&register.bits) => {
                (register.slot, u64::from(register.bits / 8))
            }
            (_, &Operand::Literal(Literal::Integer(value))) => (self.linker.constant(value), 8),
            (_, &Operand::Literal(Literal::Single(bits))) => (self.linker.constant(bits.into()), 4),
            _ => return Err(Error::unsupported("this kind of argument in a call")),
        };
        Ok((self.place_in_frame(size, size)?, Some(slot)))
    }
}
