//! One warp's registers.

use crate::WARP_SIZE;
use crate::ir::{Alu, Instruction, Mode, Program, Row, Slot, each_lane};

/// With fewer active lanes, a loop over them beats one over the whole row.
const DENSE: u32 = 8;

#[derive(Debug, Default)]
pub struct Registers {
    /// Boxed, so that a result replaces a whole row by a swap.
    pub rows: Box<[Box<Row>]>,
    pub predicates: Box<[u32]>,
    spare: Option<Box<Row>>,
}

impl Registers {
    pub fn new(program: &Program) -> Self {
        let mut predicates: Box<[u32]> = vec![0; program.predicate_count as usize].into();
        predicates[Slot::TRUE.index()] = u32::MAX;
        let row = Box::new([0; WARP_SIZE]);
        Self { rows: vec![row.clone(); program.register_count as usize].into(), predicates, spare: Some(row) }
    }

    #[inline(always)]
    pub fn row<'r>(&'r self, constants: &'r [Row], slot: Slot) -> &'r Row {
        if slot.is_constant() { &constants[slot.index()] } else { &self.rows[slot.index()] }
    }

    #[inline(always)]
    pub fn row_mut(&mut self, slot: Slot) -> &mut Row {
        &mut self.rows[slot.index()]
    }

    #[inline(always)]
    pub fn predicate(&self, slot: Slot) -> u32 {
        let lanes = self.predicates[slot.index()];
        if slot.0 & Slot::NEGATED == 0 { lanes } else { !lanes }
    }

    #[inline(always)]
    pub fn set_predicate(&mut self, slot: Slot, lanes: u32, values: u32) {
        let predicate = &mut self.predicates[slot.index()];
        *predicate = *predicate & !lanes | values & lanes;
    }

    /// One lane of a register, a constant or a predicate.
    pub fn get(&self, constants: &[Row], slot: Slot, lane: usize) -> u64 {
        if slot.is_predicate() {
            (self.predicate(slot) >> lane & 1).into()
        } else {
            self.row(constants, slot)[lane]
        }
    }

    /// Sets some lanes of a register or a predicate to one value.
    pub fn fill(&mut self, slot: Slot, lanes: u32, value: u64) {
        if slot.is_predicate() {
            self.set_predicate(slot, lanes, if value == 0 { 0 } else { u32::MAX });
        } else if lanes == u32::MAX {
            *self.row_mut(slot) = [value; WARP_SIZE];
        } else {
            let row = self.row_mut(slot);
            each_lane!(lane in lanes => { row[lane] = value });
        }
    }

    /// Computes some lanes of `output` from other rows. `live` are the lanes that have not exited.
    #[inline(always)]
    fn produce(&mut self, output: Slot, lanes: u32, live: u32, compute: impl FnOnce(&Self, &mut Row)) {
        let mut result = match self.spare.take() {
            Some(row) => row,
            None => Box::new([0; WARP_SIZE]),
        };
        compute(self, &mut result);
        let row = &mut self.rows[output.index()];
        if lanes == live {
            std::mem::swap(row, &mut result);
        } else {
            each_lane!(lane in lanes => { row[lane] = result[lane] });
        }
        self.spare = Some(result);
    }

    #[inline(always)]
    pub fn alu(
        &mut self,
        constants: &[Row],
        instruction: &Instruction,
        alu: &Alu,
        mode: &Mode,
        lanes: u32,
        live: u32,
    ) {
        let [a, b, c, ..] = instruction.inputs;
        self.produce(instruction.outputs[0], lanes, live, |this, result| {
            let (a, b, c) = (this.row(constants, a), this.row(constants, b), this.row(constants, c));
            match alu.row {
                Some(whole) if lanes == u32::MAX || lanes.count_ones() >= DENSE => whole(a, b, c, mode, result),
                _ => each_lane!(lane in lanes => { result[lane] = (alu.lane)(a[lane], b[lane], c[lane], mode) }),
            }
        });
    }

    pub fn select(&mut self, constants: &[Row], instruction: &Instruction, lanes: u32, live: u32) {
        let [a, b, chosen, ..] = instruction.inputs;
        self.produce(instruction.outputs[0], lanes, live, |this, result| {
            let (chosen, a) = (this.predicate(chosen), this.row(constants, a));
            if chosen & lanes == lanes {
                *result = *a;
            } else {
                *result = *this.row(constants, b);
                each_lane!(lane in chosen & lanes => { result[lane] = a[lane] });
            }
        });
    }
}
