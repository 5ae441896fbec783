//! `cp.async` and bulk copies, which finish as late as they may: when a thread waits for them.
//!
//! A copy to shared memory reads its source as it starts, and poisons its destination until it ends. The hook sees
//! both as accesses of the thread that started it. Any other use of the shared bytes meanwhile is a [`Hazard`].

use std::collections::VecDeque;
use std::ops::Range;

use crate::atomic::mbarrier;
use crate::exec::memory::{plain, read};
use crate::exec::turn::Turn;
use crate::exec::{Step, UNWRITTEN, stop};
use crate::ir::{AsyncCopy, Instruction, Space, Transfer, Width, each_lane};
use crate::syntax::types::Type;
use crate::{FaultKind, Hazard, HazardKind, Lanes, Site, WARP_SIZE};

/// Bulk copies move, and are aligned to, this many bytes at a time.
const CHUNK: usize = 16;
/// Shared memory is tracked in words of this size, which is that of the smallest copy.
const WORD: usize = 4;
const POISON: u128 = u128::from_le_bytes([UNWRITTEN; 16]);

/// The thread and the line that last did something to a word of shared memory.
#[derive(Clone, Copy, Debug)]
struct Mark {
    thread: u32,
    line: u32,
}

#[derive(Debug)]
struct Copy {
    pc: u32,
    shared: Range<usize>,
    /// How many groups its thread had committed when it started.
    group: u64,
    /// The bytes of a `cp.async`, or the global address of a bulk copy out of shared memory.
    payload: u128,
}

/// One thread's unfinished copies of one kind, oldest first.
#[derive(Debug, Default)]
struct Queue {
    copies: VecDeque<Copy>,
    committed: u64,
}

/// A bulk copy into shared memory, which ends at an `mbarrier`.
#[derive(Debug)]
struct BulkLoad {
    barrier: usize,
    to: usize,
    bytes: Vec<u8>,
}

/// The unfinished copies of a block.
#[derive(Debug)]
pub struct Copies {
    /// For each thread, its `cp.async` copies and its bulk stores.
    queues: Vec<[Queue; 2]>,
    loads: Vec<BulkLoad>,
    /// For each word: the copy that has yet to write it, and the one that has yet to read it.
    arriving: Vec<Option<Mark>>,
    leaving: Vec<Option<Mark>>,
    /// For each word, an ordinary write that no proxy fence has followed.
    unfenced: Vec<Option<Mark>>,
    /// Whether the access being made is a copy's own.
    is_copying: bool,
}

impl Copies {
    pub fn new(threads: u32, shared_bytes: usize) -> Self {
        let marks = || vec![None; shared_bytes.div_ceil(WORD)];
        let queues = (0..threads).map(|_| Default::default()).collect();
        Self {
            queues,
            loads: Vec::new(),
            arriving: marks(),
            leaving: marks(),
            unfenced: marks(),
            is_copying: false,
        }
    }
}

fn words(bytes: &Range<usize>) -> Range<usize> {
    bytes.start / WORD..bytes.end.div_ceil(WORD)
}

impl Turn<'_> {
    fn copies(&mut self) -> &mut Copies {
        let (threads, bytes) = (self.launch.threads_per_block(), self.common.shared.len());
        self.common.copies.get_or_insert_with(|| Box::new(Copies::new(threads, bytes)))
    }

    fn thread(&self, lane: usize) -> usize {
        self.number as usize * WARP_SIZE + lane
    }

    fn operands(&self, instruction: &Instruction) -> [[u64; WARP_SIZE]; 4] {
        [0, 1, 2, 3].map(|input| *self.warp.registers.row(self.constants, instruction.inputs[input]))
    }

    pub(super) fn async_copy(&mut self, instruction: &Instruction, op: AsyncCopy, lanes: u32) -> Step {
        let [a, b, c, d] = self.operands(instruction);
        let offset = |address: u64| address as u32 as usize;
        match op {
            AsyncCopy::Start(size) => self.start_copy(instruction, size, lanes)?,
            AsyncCopy::BulkLoad => each_lane!(lane in lanes => {
                let to = self.bulk_range(lane, a[lane], c[lane])?;
                self.start_bulk_load(instruction, lane, to, b[lane], offset(d[lane]))?;
            }),
            AsyncCopy::BulkStore => each_lane!(lane in lanes => {
                let from = self.bulk_range(lane, b[lane], c[lane])?;
                self.start_bulk_store(instruction, lane, a[lane], from);
            }),
            AsyncCopy::Commit { bulk } => each_lane!(lane in lanes => {
                let thread = self.thread(lane);
                self.copies().queues[thread][usize::from(bulk)].committed += 1;
            }),
            AsyncCopy::Wait { bulk, pending } => self.finish_copies(lanes, bulk, pending)?,
            AsyncCopy::Poll => each_lane!(lane in lanes => { self.finish_a_bulk_load(offset(a[lane])) }),
            AsyncCopy::ProxyFence => {
                self.common.copies.iter_mut().for_each(|copies| copies.unfenced.fill(None))
            }
        }
        Ok(())
    }

    /// An access that a copy makes itself, between `self.data` and `self.addresses`.
    fn copy_access(
        &mut self,
        instruction: &Instruction,
        stores: bool,
        space: Space,
        size: usize,
        lanes: u32,
    ) -> Step {
        let transfer = if stores { Transfer::Store } else { Transfer::Load(Width::of(Type::U64)) };
        self.copies().is_copying = true;
        let result = self.transfer(instruction, &plain(transfer, space, size as u8), lanes);
        self.copies().is_copying = false;
        result.map(drop)
    }

    fn start_copy(&mut self, instruction: &Instruction, size: u8, lanes: u32) -> Step {
        let ([to, from, filled, _], size) = (self.operands(instruction), usize::from(size));
        let (mut values, mut whole) = ([0; WARP_SIZE], 0);
        each_lane!(lane in lanes => {
            if filled[lane] as u32 as usize >= size {
                whole |= 1 << lane;
                continue;
            }
            for byte in 0..u64::from(filled[lane] as u32) {
                let value = self.load_generic(instruction, lane, from[lane].wrapping_add(byte), 1)?;
                values[lane] |= u128::from(value) << (8 * byte);
            }
        });
        self.addresses = from;
        if whole != 0 {
            self.copy_access(instruction, false, Space::Global, size, whole)?;
            each_lane!(lane in whole => { values[lane] = self.data[lane] });
        }
        (self.addresses, self.data) = (to, [POISON; WARP_SIZE]);
        self.copy_access(instruction, true, Space::Shared, size, lanes)?;
        each_lane!(lane in lanes => {
            let (start, thread, pc) = (self.addresses[lane] as usize, self.thread(lane), self.pc);
            self.mark_arriving(instruction, lane, start..start + size);
            let queue = &mut self.copies().queues[thread][0];
            queue.copies.push_back(Copy { pc, shared: start..start + size, group: queue.committed, payload: values[lane] });
        });
        Ok(())
    }

    fn mark_arriving(&mut self, instruction: &Instruction, lane: usize, bytes: Range<usize>) {
        self.check_unfinished(instruction.line, lane, &bytes, true);
        let (mark, copies) =
            (Mark { thread: self.thread(lane) as u32, line: instruction.line }, self.copies());
        copies.arriving[words(&bytes)].fill(Some(mark));
        copies.unfenced[words(&bytes)].fill(None);
    }

    fn bulk_range(&self, lane: usize, offset: u64, len: u64) -> Step<Range<usize>> {
        let (start, len, size) = (offset as u32 as usize, len as u32 as usize, self.common.shared.len());
        let copy = || format!("a bulk copy of {len} bytes at offset {start} of shared memory");
        if (start | len) % CHUNK != 0 {
            return stop(
                FaultKind::Misaligned,
                lane,
                format!("{}: both must be multiples of {CHUNK}", copy()),
            );
        }
        if start + len > size {
            return stop(FaultKind::OutOfBounds, lane, format!("{}, which has {size} bytes", copy()));
        }
        Ok(start..start + len)
    }

    fn start_bulk_load(
        &mut self,
        instruction: &Instruction,
        lane: usize,
        to: Range<usize>,
        from: u64,
        barrier: usize,
    ) -> Step {
        let mut bytes = Vec::with_capacity(to.len());
        for offset in (0..to.len()).step_by(CHUNK) {
            self.addresses[lane] = from.wrapping_add(offset as u64);
            self.copy_access(instruction, false, Space::Global, CHUNK, 1 << lane)?;
            bytes.extend(self.data[lane].to_le_bytes());
            (self.addresses[lane], self.data[lane]) = ((to.start + offset) as u64, POISON);
            self.copy_access(instruction, true, Space::Shared, CHUNK, 1 << lane)?;
        }
        self.mark_arriving(instruction, lane, to.clone());
        self.copies().loads.push(BulkLoad { barrier, to: to.start, bytes });
        self.wrote();
        Ok(())
    }

    /// Ends one of the bulk loads that the `mbarrier` at this offset waits for, chosen by the hook.
    fn finish_a_bulk_load(&mut self, barrier: usize) {
        let Some(copies) = &mut self.common.copies else { return };
        let waiting: Vec<_> =
            (0..copies.loads.len()).filter(|&index| copies.loads[index].barrier == barrier).collect();
        // A barrier out of bounds stops the instruction that follows.
        if waiting.is_empty() || barrier + 8 > self.common.shared.len() {
            return;
        }
        let BulkLoad { to, bytes, .. } = copies.loads.remove(waiting[self.hook.choose(waiting.len())]);
        copies.arriving[words(&(to..to + bytes.len()))].fill(None);
        self.common.shared[to..to + bytes.len()].copy_from_slice(&bytes);
        let state = &mut self.common.shared[barrier..barrier + 8];
        let operand = mbarrier::operand(0, (bytes.len() as u64).wrapping_neg());
        state.copy_from_slice(&mbarrier::arrive(read(state) as u64, operand, false).to_le_bytes());
        self.wrote();
    }

    fn start_bulk_store(&mut self, instruction: &Instruction, lane: usize, to: u64, from: Range<usize>) {
        self.check_unfinished(instruction.line, lane, &from, false);
        if let Some(write) = self.copies().unfenced[words(&from)].iter().find_map(|mark| *mark) {
            self.report(HazardKind::MissingProxyFence, (write, true), (instruction.line, lane, false), &from);
        }
        let (thread, pc, copies) = (self.thread(lane), self.pc, self.copies());
        copies.leaving[words(&from)].fill(Some(Mark { thread: thread as u32, line: instruction.line }));
        let queue = &mut copies.queues[thread][1];
        queue.copies.push_back(Copy { pc, shared: from, group: queue.committed, payload: to.into() });
    }

    /// Ends the lanes' copies, except those of each lane's newest `pending` groups. `None` ends all, committed or not.
    pub(super) fn finish_copies(&mut self, lanes: u32, bulk: bool, pending: Option<u32>) -> Step {
        let first_thread = self.thread(0);
        while let Some(copies) = &mut self.common.copies {
            // The lanes whose oldest copy is due and comes from one instruction end it together.
            let (mut due, mut together) = (Vec::<Copy>::new(), 0);
            each_lane!(lane in lanes => {
                let Queue { copies, committed } = &mut copies.queues[first_thread + lane][usize::from(bulk)];
                let is_due = |copy: &mut Copy| {
                    pending.is_none_or(|pending| copy.group + u64::from(pending) < *committed)
                        && due.first().is_none_or(|first| first.pc == copy.pc)
                };
                if let Some(copy) = copies.pop_front_if(is_due) {
                    due.push(copy);
                    together |= 1 << lane;
                }
            });
            let Some(instruction) = due.first().map(|first| &self.code[first.pc as usize]) else { break };
            let waiter = std::mem::replace(&mut self.pc, due[0].pc);
            for (lane, copy) in Lanes(together).zip(&due) {
                if bulk {
                    self.finish_bulk_store(instruction, lane, copy)?;
                } else {
                    self.copies().arriving[words(&copy.shared)].fill(None);
                    (self.addresses[lane], self.data[lane]) = (copy.shared.start as u64, copy.payload);
                }
            }
            if !bulk {
                self.copy_access(instruction, true, Space::Shared, due[0].shared.len(), together)?;
            }
            self.pc = waiter;
        }
        Ok(())
    }

    fn finish_bulk_store(&mut self, instruction: &Instruction, lane: usize, copy: &Copy) -> Step {
        self.copies().leaving[words(&copy.shared)].fill(None);
        for offset in (0..copy.shared.len()).step_by(CHUNK) {
            self.addresses[lane] = (copy.shared.start + offset) as u64;
            self.copy_access(instruction, false, Space::Shared, CHUNK, 1 << lane)?;
            self.addresses[lane] = (copy.payload as u64).wrapping_add(offset as u64);
            self.copy_access(instruction, true, Space::Global, CHUNK, 1 << lane)?;
        }
        Ok(())
    }

    /// Holds an ordinary access to shared memory, at `self.addresses`, against the copies.
    pub(super) fn check_against_copies(&mut self, line: u32, lanes: u32, size: usize, writes: bool) {
        if self.copies().is_copying {
            return;
        }
        each_lane!(lane in lanes => {
            let (start, thread) = (self.addresses[lane] as usize, self.thread(lane) as u32);
            self.check_unfinished(line, lane, &(start..start + size), writes);
            if writes {
                self.copies().unfenced[words(&(start..start + size))].fill(Some(Mark { thread, line }));
            }
        });
    }

    fn check_unfinished(&mut self, line: u32, lane: usize, bytes: &Range<usize>, writes: bool) {
        let copies = self.copies();
        let first = |marks: &[Option<Mark>]| marks[words(bytes)].iter().find_map(|mark| *mark);
        let arriving = first(&copies.arriving).map(|mark| (mark, true));
        if let Some(copy) =
            arriving.or_else(|| first(&copies.leaving).filter(|_| writes).map(|mark| (mark, false)))
        {
            self.report(HazardKind::MissingWait, copy, (line, lane, writes), bytes);
        }
    }

    fn report(
        &mut self,
        kind: HazardKind,
        (mark, wrote): (Mark, bool),
        now: (u32, usize, bool),
        bytes: &Range<usize>,
    ) {
        let (warp, lanes) = (mark.thread / WARP_SIZE as u32, Lanes(1 << (mark.thread % WARP_SIZE as u32)));
        let (line, lane, writes) = now;
        self.hook.hazard(&Hazard {
            kind,
            bytes: bytes.start as u64..bytes.end as u64,
            sides: [
                (Site { warp, lanes, line: mark.line }, wrote),
                (Site { warp: self.number, lanes: Lanes(1 << lane), line }, writes),
            ],
        });
    }
}
