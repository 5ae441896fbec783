//! Shuffles, votes and the other instructions that wait for lanes of their own warp.
//!
//! The lanes may be at different instructions, as long as those are of one kind and name the same members.

use crate::exec::turn::Turn;
use crate::exec::warp::{Group, Wait};
use crate::exec::{Step, first_lane, stop};
use crate::ir::{Collective, Instruction, Op, Row, Shuffle, Width, each_lane};
use crate::{FaultKind, Lanes, WARP_SIZE};

/// The lane that a shuffle reads, if it is in range.
fn source_lane(shuffle: Shuffle, lane: usize, source: u64, segment: u64) -> Option<usize> {
    let (lane, source) = (lane as i64, (source & 31) as i64);
    let (clamp, fixed) = ((segment & 31) as i64, (segment >> 8 & 31) as i64);
    let bound = lane & fixed | clamp & !fixed;
    let from = match shuffle {
        Shuffle::Up => return (lane - source >= bound).then_some((lane - source) as usize),
        Shuffle::Down => lane + source,
        Shuffle::Butterfly => lane ^ source,
        Shuffle::Index => lane & fixed | source & !fixed,
    };
    (from <= bound).then_some(from as usize)
}

fn lanes_where(lanes: u32, test: impl Fn(usize) -> bool) -> u32 {
    let mut found = 0;
    each_lane!(lane in lanes => { found |= u32::from(test(lane)) << lane });
    found
}

impl Turn<'_> {
    pub(super) fn join_collective(&mut self, instruction: &Instruction, group: Group) -> Step {
        let members = self.warp.registers.row(self.constants, instruction.inputs[0]);
        let outsiders = lanes_where(group.lanes, |lane| members[lane] >> lane & 1 == 0);
        if outsiders != 0 {
            let lane = first_lane(outsiders);
            let message = format!("lane {lane} is not in its own member mask {:#010x}", members[lane] as u32);
            return stop(FaultKind::IllegalInstruction, lane, message);
        }
        self.warp.add(Group { wait: Wait::Lanes, ..group });
        self.complete_collectives();
        Ok(())
    }

    /// Carries out each collective whose members have all arrived or exited.
    pub(super) fn complete_collectives(&mut self) {
        let (mut kinds, mut members, mut values) =
            ([Collective::Sync; WARP_SIZE], [0; WARP_SIZE], [0; WARP_SIZE]);
        let mut waiting = 0;
        for group in self.warp.groups.iter().filter(|group| group.wait == Wait::Lanes) {
            let instruction = &self.code[group.pc as usize];
            let Op::Collective(kind) = instruction.op else { continue };
            let masks = self.warp.registers.row(self.constants, instruction.inputs[0]);
            each_lane!(lane in group.lanes => {
                kinds[lane] = kind;
                members[lane] = masks[lane] as u32 & self.warp.live;
                values[lane] = self.warp.registers.get(self.constants, instruction.inputs[1], lane);
            });
            waiting |= group.lanes;
        }
        while waiting != 0 {
            let leader = first_lane(waiting);
            let (kind, wanted) = (kinds[leader], members[leader]);
            let present = lanes_where(waiting, |lane| members[lane] == wanted && kinds[lane] == kind);
            if present == wanted {
                self.release_collective(kind, wanted, &values);
            }
            waiting &= !present;
        }
    }

    fn release_collective(&mut self, kind: Collective, members: u32, values: &Row) {
        let mut reported = false;
        for index in 0..self.warp.groups.len() {
            let group = self.warp.groups[index];
            let lanes = group.lanes & members;
            if lanes == 0 {
                continue;
            }
            let instruction = &self.code[group.pc as usize];
            if kind != Collective::Sync {
                self.write_results(instruction, kind, members, lanes, values);
            } else if !std::mem::replace(&mut reported, true) {
                self.hook.warp_sync(self.site(instruction, members));
            }
            self.warp.groups[index] = Group { pc: group.pc + 1, lanes, wait: Wait::Ready, ..group };
            self.warp.add(Group { lanes: group.lanes & !members, ..group });
        }
    }

    fn write_results(
        &mut self,
        instruction: &Instruction,
        kind: Collective,
        members: u32,
        lanes: u32,
        values: &Row,
    ) {
        let registers = &mut self.warp.registers;
        let [output, flag, ..] = instruction.outputs;
        let ballot = || lanes_where(members, |lane| values[lane] != 0);
        let matching = |ty, lane: usize| {
            lanes_where(members, |other| (values[other] ^ values[lane]) & Width::of(ty).mask == 0)
        };
        match kind {
            Collective::Sync => {}
            Collective::Shuffle(shuffle) => {
                let [sources, segments] =
                    [2, 3].map(|input| *registers.row(self.constants, instruction.inputs[input]));
                let (row, mut in_range) = (registers.row_mut(output), 0);
                each_lane!(lane in lanes => {
                    let from = source_lane(shuffle, lane, sources[lane], segments[lane]);
                    in_range |= u32::from(from.is_some()) << lane;
                    // A lane that takes no part has no defined value, and gives 0 here.
                    let from = from.unwrap_or(lane);
                    row[lane] = if members >> from & 1 != 0 { values[from] } else { 0 };
                });
                registers.set_predicate(flag, lanes, in_range);
            }
            Collective::All => registers.fill(output, lanes, (ballot() == members).into()),
            Collective::Any => registers.fill(output, lanes, (ballot() != 0).into()),
            Collective::Uniform => registers.fill(output, lanes, [0, members].contains(&ballot()).into()),
            Collective::Ballot => registers.fill(output, lanes, ballot().into()),
            Collective::MatchAny(ty) => {
                each_lane!(lane in lanes => { registers.row_mut(output)[lane] = matching(ty, lane).into() });
            }
            Collective::MatchAll(ty) => {
                let same = matching(ty, first_lane(members)) == members;
                registers.fill(output, lanes, if same { members.into() } else { 0 });
                registers.fill(flag, lanes, same.into());
            }
            Collective::Reduce(operation) => {
                let total = Lanes(members).map(|lane| values[lane]).reduce(|a, b| operation.apply(a, b, 0));
                registers.fill(output, lanes, total.unwrap_or(0));
            }
            Collective::Elect => {
                registers.fill(output, lanes, first_lane(members) as u64);
                registers.set_predicate(flag, lanes, 1 << first_lane(members));
            }
        }
    }
}
