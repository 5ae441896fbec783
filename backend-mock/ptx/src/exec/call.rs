//! Calls and returns. Each lane has a stack of its own.

use crate::exec::turn::Turn;
use crate::exec::warp::Group;
use crate::exec::{Step, UNWRITTEN, first_lane, stop};
use crate::ir::{Call, Callee, Instruction, Routine, Span, each_lane, window};
use crate::{FaultKind, Lanes, limits};

#[derive(Clone, Debug)]
struct Frame {
    function: usize,
    /// The call, by address and by number.
    pc: u32,
    call: u32,
    /// Where the frame starts in local memory, and where the caller's ends.
    base: usize,
    caller_end: usize,
    /// The registers and then the predicates of an outer call of the same function.
    saved: Vec<u64>,
}

#[derive(Clone, Debug)]
pub struct Stack {
    /// Local memory, up to the end of the innermost frame.
    pub memory: Vec<u8>,
    frames: Vec<Frame>,
    saved_bytes: usize,
}

impl Stack {
    pub fn new(frame_size: usize) -> Self {
        Self { memory: vec![UNWRITTEN; frame_size], frames: Vec::new(), saved_bytes: 0 }
    }

    pub fn base(&self) -> usize {
        self.frames.last().map_or(0, |frame| frame.base)
    }

    /// Copies parameters or results between two frames. Compilers widen small ones on one side only.
    fn pass(&mut self, from: (usize, &[Span]), to: (usize, &[Span])) {
        for (source, target) in from.1.iter().zip(to.1) {
            let start = from.0 + source.start;
            self.memory.copy_within(start..start + source.len().min(target.len()), to.0 + target.start);
        }
    }

    /// An argument of a call that the innermost function makes.
    pub fn argument(&self, call: &Call, index: usize) -> u64 {
        let bytes =
            call.arguments.get(index).map_or(&[][..], |span| &self.memory[self.base()..][span.clone()]);
        bytes.iter().take(8).rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
    }

    pub fn set_result(&mut self, call: &Call, value: u32) {
        let base = self.base();
        if let Some(span) = call.results.first() {
            self.memory[base..][span.clone()]
                .iter_mut()
                .zip(value.to_le_bytes())
                .for_each(|(to, byte)| *to = byte);
        }
    }
}

impl<'a> Turn<'a> {
    pub(super) fn call(&mut self, instruction: &Instruction, number: u32, mut group: Group) -> Step {
        let call = &self.program.calls[number as usize];
        let lane = first_lane(group.lanes);
        let function = match call.callee {
            Callee::Direct(function) => function,
            Callee::Indirect => {
                let targets = self.warp.registers.row(self.constants, instruction.inputs[0]);
                let target = targets[lane];
                let others = Lanes(group.lanes)
                    .filter(|&other| targets[other] != target)
                    .fold(0, |all, other| all | 1 << other);
                self.warp.add(Group { lanes: others, ..group });
                group.lanes &= !others;
                usize::try_from(target.wrapping_sub(window::FUNCTION)).unwrap_or(usize::MAX)
            }
            Callee::AssertFail => return self.fail_assertion(instruction, call, lane),
            Callee::Printf => {
                each_lane!(lane in group.lanes => { self.printf(instruction, call, lane)? });
                self.warp.add(Group { pc: group.pc + 1, ..group });
                return Ok(());
            }
        };
        let routine = self.routine(function, lane)?;
        if routine.parameters.len() != call.arguments.len() || routine.results.len() < call.results.len() {
            return stop(
                FaultKind::IllegalInstruction,
                lane,
                "a call does not match its function's parameters",
            );
        }
        each_lane!(lane in group.lanes => {
            let (stack, registers) = (&mut self.warp.stacks[lane], &self.warp.registers);
            let mut saved = Vec::new();
            if stack.frames.iter().rev().any(|frame| frame.function == function) {
                saved.extend(routine.registers.clone().map(|index| registers.rows[index][lane]));
                saved.extend(routine.predicates.clone().map(|index| u64::from(registers.predicates[index])));
            }
            let (caller_base, caller_end) = (stack.base(), stack.memory.len());
            let base = caller_end.next_multiple_of(routine.frame_align);
            stack.saved_bytes += size_of_val(&saved[..]);
            if stack.frames.len() == limits::CALL_DEPTH
                || (base + routine.frame_size + stack.saved_bytes) as u64 > limits::LOCAL_BYTES
            {
                let (depth, bytes) = (limits::CALL_DEPTH, limits::LOCAL_BYTES);
                return stop(FaultKind::StackOverflow, lane, format!("the stack is past {depth} calls or {bytes} bytes"));
            }
            stack.memory.resize(base + routine.frame_size, UNWRITTEN);
            stack.pass((caller_base, &call.arguments), (base, &routine.parameters));
            stack.frames.push(Frame { function, pc: group.pc, call: number, base, caller_end, saved });
        });
        self.warp.add(Group { pc: routine.entry, depth: group.depth + 1, ..group });
        Ok(())
    }

    fn routine(&self, function: usize, lane: usize) -> Step<&'a Routine> {
        match self.program.routines.get(&function) {
            Some(Ok(routine)) => Ok(routine),
            Some(Err(error)) => {
                stop(FaultKind::IllegalInstruction, lane, format!("the called function cannot run: {error}"))
            }
            None => stop(
                FaultKind::IllegalInstruction,
                lane,
                "a call through a pointer that leads to no function",
            ),
        }
    }

    pub(super) fn return_from_call(&mut self, group: Group) -> Step {
        each_lane!(lane in group.lanes => {
            let Some(frame) = self.warp.stacks[lane].frames.pop() else {
                return stop(FaultKind::IllegalInstruction, lane, "a return without a call");
            };
            let routine = self.routine(frame.function, lane)?;
            let (stack, registers) = (&mut self.warp.stacks[lane], &mut self.warp.registers);
            stack.pass((frame.base, &routine.results), (stack.base(), &self.program.calls[frame.call as usize].results));
            stack.memory.truncate(frame.caller_end);
            stack.saved_bytes -= size_of_val(&frame.saved[..]);
            let mut saved = frame.saved.into_iter();
            for (index, value) in routine.registers.clone().zip(&mut saved) {
                registers.rows[index][lane] = value;
            }
            for (index, value) in routine.predicates.clone().zip(saved) {
                registers.predicates[index] ^= (registers.predicates[index] ^ value as u32) & 1 << lane;
            }
            let back = Group { pc: frame.pc + 1, lanes: 1 << lane, depth: group.depth - 1, ..group };
            match self.warp.groups.last_mut() {
                Some(last) if (last.pc, last.depth, last.wait) == (back.pc, back.depth, back.wait) => last.lanes |= back.lanes,
                _ => self.warp.add(back),
            }
        });
        Ok(())
    }
}
