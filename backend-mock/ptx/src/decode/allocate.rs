//! Maps a function's variables to few registers.
//!
//! Compilers give every value a name of its own, thousands in one kernel. At 256 bytes for each, a warp's
//! registers would take longer to clear than most warps take to run.

use crate::error::{Error, Result};
use crate::ir::{Instruction, Op, Slot};
use crate::limits;

const NONE: u32 = u32::MAX;

/// A straight run of instructions.
struct Run {
    first: u32,
    last: u32,
    predecessors: Vec<u32>,
}

#[derive(Clone)]
struct Variable {
    /// It may hold a value that is still needed anywhere between these instructions.
    first: u32,
    last: u32,
    is_predicate: bool,
    /// The runs that overwrite it in all lanes.
    written_in: Vec<u32>,
    /// The runs that read it before they overwrite it.
    needed_by: Vec<u32>,
}

impl Variable {
    #[inline(always)]
    fn cover(&mut self, position: u32) {
        if position < self.first {
            self.first = position;
        }
        if position > self.last {
            self.last = position;
        }
    }
}

/// Renames the `count` variables of `code`. Registers and predicates are numbered from `first`; returns
/// the numbers after the last of each.
pub fn allocate(code: &mut [Instruction], count: u32, first: [u32; 2]) -> Result<[u32; 2]> {
    let runs = runs(code);
    let mut variables = occurrences(code, &runs, count);
    cover_live_runs(&mut variables, &runs)?;
    let (numbers, end) = assign(&variables, first);
    if end[0].max(end[1]) > limits::LIVE_REGISTERS {
        return Err(Error::limit("registers live at once", limits::LIVE_REGISTERS));
    }
    for instruction in code {
        each_slot(instruction, |slot, _| slot.0 = slot.0 & !Slot::INDEX | numbers[slot.index()]);
    }
    Ok(end)
}

/// Visits an instruction's variables: first those read, then those written.
#[inline(always)]
fn each_slot(instruction: &mut Instruction, mut visit: impl FnMut(&mut Slot, bool)) {
    let mut index = 0;
    while index < 10 {
        let slot = match index {
            0 => &mut instruction.guard,
            1..6 => &mut instruction.inputs[index - 1],
            _ => &mut instruction.outputs[index - 6],
        };
        if slot.is_variable() {
            visit(slot, index >= 6);
        }
        index += 1;
    }
}

fn runs(code: &[Instruction]) -> Vec<Run> {
    let mut run_at = vec![NONE; code.len() + 1];
    (run_at[0], run_at[code.len()]) = (0, 0);
    for (position, instruction) in code.iter().enumerate() {
        match instruction.op {
            Op::Branch(target) => (run_at[target as usize], run_at[position + 1]) = (0, 0),
            Op::Return | Op::Exit | Op::Trap => run_at[position + 1] = 0,
            _ => {}
        }
    }
    let mut runs = Vec::new();
    let mut first = 0;
    for next in 1..=code.len() {
        if run_at[next] != NONE {
            run_at[first] = runs.len() as u32;
            runs.push(Run { first: first as u32, last: next as u32 - 1, predecessors: Vec::new() });
            first = next;
        }
    }
    for run in 0..runs.len() {
        let last = &code[runs[run].last as usize];
        if let Op::Branch(target) = last.op {
            runs[run_at[target as usize] as usize].predecessors.push(run as u32);
        }
        let leaves =
            last.guard == Slot::TRUE && matches!(last.op, Op::Branch(_) | Op::Return | Op::Exit | Op::Trap);
        if !leaves && let Some(next) = runs.get_mut(run + 1) {
            next.predecessors.push(run as u32);
        }
    }
    runs
}

fn occurrences(code: &mut [Instruction], runs: &[Run], count: u32) -> Vec<Variable> {
    let unused =
        Variable { first: NONE, last: 0, is_predicate: false, written_in: Vec::new(), needed_by: Vec::new() };
    let mut variables = vec![unused; count as usize];
    // The last run in which each variable was entered in `written_in`, and in `needed_by`.
    let mut entered = vec![[NONE; 2]; count as usize];
    let (all, entered) = (&mut variables[..], &mut entered[..]);
    for (number, run) in (0..).zip(runs) {
        for position in run.first..run.last + 1 {
            let instruction = &mut code[position as usize];
            let unconditional = instruction.guard.0 == Slot::TRUE.0;
            each_slot(instruction, |slot, writes| {
                let (variable, [written, needed]) = (&mut all[slot.index()], &mut entered[slot.index()]);
                variable.cover(position);
                variable.is_predicate = slot.is_predicate();
                if *written != number && writes && unconditional {
                    *written = number;
                    variable.written_in.push(number);
                } else if *written != number && *needed != number && !writes {
                    *needed = number;
                    variable.needed_by.push(number);
                }
            });
        }
    }
    variables
}

/// Walks back from each use to the writes that reach it.
fn cover_live_runs(variables: &mut [Variable], runs: &[Run]) -> Result<()> {
    // For each run, the last variable found to be overwritten in it, and to be live at its start.
    let mut marks = vec![[NONE; 2]; runs.len()];
    let marks = &mut marks[..];
    let mut steps = 0;
    for (number, variable) in (0..).zip(variables) {
        if variable.needed_by.is_empty() {
            continue;
        }
        let mut pending = std::mem::take(&mut variable.needed_by);
        variable.written_in.iter().for_each(|&run| marks[run as usize][0] = number);
        pending.iter().for_each(|&run| marks[run as usize][1] = number);
        while let Some(run) = pending.pop() {
            let run = &runs[run as usize];
            variable.cover(run.first);
            steps += run.predecessors.len();
            for &before in &run.predecessors {
                variable.cover(runs[before as usize].last);
                let [written, live] = &mut marks[before as usize];
                if *written != number && *live != number {
                    *live = number;
                    pending.push(before);
                }
            }
        }
        if steps > limits::LIVENESS_STEPS {
            return Err(Error::limit("steps to find where registers are live", limits::LIVENESS_STEPS));
        }
    }
    Ok(())
}

/// A linear scan. Two variables that meet in one instruction never share a register.
fn assign(variables: &[Variable], mut next: [u32; 2]) -> (Vec<u32>, [u32; 2]) {
    const ENDS: u64 = 1 << 32;
    let mut events = Vec::with_capacity(2 * variables.len());
    for (number, variable) in (0..).zip(variables).filter(|(_, variable)| variable.first != NONE) {
        events.push(u64::from(variable.first) << 33 | number);
        events.push(u64::from(variable.last) << 33 | ENDS | number);
    }
    events.sort();
    let mut numbers = vec![0; variables.len()];
    let mut free = [Vec::new(), Vec::new()];
    for event in events {
        let variable = event as u32 as usize;
        let class = usize::from(variables[variable].is_predicate);
        if event & ENDS != 0 {
            free[class].push(numbers[variable]);
        } else {
            numbers[variable] = free[class].pop().unwrap_or_else(|| {
                next[class] += 1;
                next[class] - 1
            });
        }
    }
    (numbers, next)
}
