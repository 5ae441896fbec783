//! One block of a launch, run a warp at a time.

use crate::exec::async_copy::Copies;
use crate::exec::barrier::Arrivals;
use crate::exec::call::Stack;
use crate::exec::registers::Registers;
use crate::exec::turn::Turn;
use crate::exec::warp::{Wait, Warp};
use crate::exec::{UNWRITTEN, coordinates};
use crate::{Fault, Hook, Launch, WARP_SIZE};

/// Bytes of global memory that a parked warp polls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Watch {
    /// Their address.
    pub address: u64,
    /// How many: 1 to 16.
    pub size: u32,
    /// What the warp last read there. Memory may differ already, so compare before waiting for a write.
    pub value: u128,
}

/// When a warp is worth running again. Running it in any state is harmless.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WarpState {
    /// Now: it has not started, has used its budget, or was released by another warp of its block.
    Ready,
    /// When it turns `Ready`: its lanes wait at a barrier, or for lanes of their own warp.
    AtBarrier,
    /// When memory differs from one of [`Block::watches`], or it turns `Ready`. It repeats strong loads,
    /// failing atomics or clock reads and sees nothing new, or loops with no change to its registers. The loop
    /// may be bounded, or read an abort word or the clock only now and then, so [`Block::push`] it before
    /// calling it deadlocked.
    Parked {
        /// Whether it has read the clock since it last wrote to memory, so that time may end its wait.
        reads_clock: bool,
    },
    /// After about this long (`nanosleep`).
    Sleeping {
        /// The time asked for.
        nanoseconds: u32,
    },
    /// Never.
    Exited,
}

/// What one turn of a warp did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Why it stopped.
    pub state: WarpState,
    /// Instructions, counted once for the warp.
    pub instructions: u64,
    /// Instructions, counted once for each lane.
    pub thread_instructions: u64,
    /// Whether it changed memory, read something new or had lanes exit. False for a turn of mere spinning.
    pub advanced: bool,
    /// Whether other warps of the block may have turned `Ready`.
    pub woke_others: bool,
}

/// What the warps of a block have in common.
#[derive(Debug)]
pub struct Common {
    pub number: u64,
    pub index: [u32; 3],
    pub shared: Box<[u8]>,
    /// Up to the highest number that has been used.
    pub barriers: Vec<Arrivals>,
    /// Absent until it is needed, so that other kernels pay nothing.
    pub copies: Option<Box<Copies>>,
}

/// The registers, shared memory and local memory of one block. `Send`.
#[derive(Debug)]
pub struct Block {
    launch: Launch,
    common: Common,
    warps: Box<[Warp]>,
    fault: Option<Fault>,
}

impl Block {
    pub(crate) fn new(launch: Launch, number: u64) -> Self {
        let threads = launch.threads_per_block();
        let warps =
            (0..threads).step_by(WARP_SIZE).map(|first| Warp::new(!u32::MAX.unbounded_shl(threads - first)));
        let common = Common {
            number,
            index: coordinates(number, launch.config.grid),
            shared: vec![UNWRITTEN; launch.shared_bytes()].into(),
            barriers: Vec::new(),
            copies: launch
                .kernel
                .program
                .stores_in_bulk
                .then(|| Box::new(Copies::new(threads, launch.shared_bytes()))),
        };
        Self { launch, common, warps: warps.collect(), fault: None }
    }

    /// `blockIdx`.
    pub fn index(&self) -> [u32; 3] {
        self.common.index
    }

    /// How many warps it has. The methods below take an index under this.
    pub fn warp_count(&self) -> usize {
        self.warps.len()
    }

    /// Runs a warp until it cannot go on, or for `budget` instructions. After a fault, returns that fault.
    pub fn run(&mut self, warp: usize, budget: u32, hook: &mut dyn Hook) -> Result<Progress, Fault> {
        if let Some(fault) = &self.fault {
            return Err(fault.clone());
        }
        let mut progress = Progress {
            state: WarpState::Exited,
            instructions: 0,
            thread_instructions: 0,
            advanced: false,
            woke_others: false,
        };
        if self.warps[warp].live == 0 {
            return Ok(progress);
        }
        self.prepare(warp);
        while self.take_turn(warp, budget, hook, &mut progress)? {
            for (number, arrivals) in self.common.barriers.iter_mut().enumerate() {
                if arrivals.is_complete(&self.warps) {
                    arrivals.release(number, &mut self.warps, &self.launch.kernel.program, hook);
                    progress.woke_others = true;
                }
            }
            if self.warps[warp].groups.is_empty() {
                self.warps[warp] = Warp::default();
                break;
            }
        }
        if progress.advanced {
            for other in self.warps.iter_mut().filter(|other| other.spin.depends_on_block) {
                other.wake();
                progress.woke_others = true;
            }
        }
        Ok(Progress { state: self.state(warp), ..progress })
    }

    fn prepare(&mut self, warp: usize) {
        let (warp, program) = (&mut self.warps[warp], &self.launch.kernel.program);
        if warp.registers.rows.is_empty() {
            warp.registers = Registers::new(program);
            if program.frame_size != 0 || !program.calls.is_empty() {
                warp.stacks = vec![Stack::new(program.frame_size); WARP_SIZE].into();
            }
        } else if !warp.end_sleep() && !warp.has(Wait::Ready) {
            warp.wake();
        }
    }

    fn take_turn(
        &mut self,
        warp: usize,
        budget: u32,
        hook: &mut dyn Hook,
        progress: &mut Progress,
    ) -> Result<bool, Fault> {
        let program = &self.launch.kernel.program;
        let mut turn = Turn {
            launch: &self.launch,
            program,
            code: &program.code,
            constants: &program.constants,
            common: &mut self.common,
            warp: &mut self.warps[warp],
            number: warp as u32,
            observes_shared: hook.observes_shared(),
            hook,
            progress,
            budget: budget.into(),
            pc: 0,
            addresses: [0; WARP_SIZE],
            data: [0; WARP_SIZE],
        };
        let (result, pc) = (turn.run(), turn.pc);
        result.map_err(|stop| {
            let fault = Fault {
                kind: stop.kind,
                line: program.code[pc as usize].line,
                block: self.common.index,
                thread: coordinates((warp * WARP_SIZE + stop.lane) as u64, self.launch.config.block),
                message: stop.message,
            };
            self.fault.insert(fault).clone()
        })
    }

    /// Lets a warp go round its loop `rounds` more times, in the calls of [`run`](Self::run) that follow,
    /// without parking or sleeping. A parked warp turns `Ready`. The credit ends when it changes memory
    /// or sees a value change.
    pub fn push(&mut self, warp: usize, rounds: u32) {
        self.warps[warp].spin.push(rounds);
        self.warps[warp].wake();
    }

    /// A warp's present state.
    pub fn state(&self, warp: usize) -> WarpState {
        self.warps[warp].state()
    }

    /// What a parked warp polls in each round. Empty if it makes no strong read of plain global memory.
    pub fn watches(&self, warp: usize) -> &[Watch] {
        &self.warps[warp].spin.watches
    }

    /// The PTX line at which a warp waits or goes on, for reports; `None` once it has exited.
    pub fn line(&self, warp: usize) -> Option<u32> {
        let group = self.warps[warp].foremost()?;
        let pc = match group.wait {
            Wait::Parked => self.warps[warp].spin.parked_at,
            Wait::Sleeping(_) => group.pc - 1,
            _ => group.pc,
        };
        Some(self.launch.kernel.program.code[pc as usize].line)
    }

    /// Whether all warps have exited.
    pub fn is_finished(&self) -> bool {
        self.warps.iter().all(|warp| warp.live == 0)
    }
}
