//! One block of a launch, run a warp at a time.

use crate::{Fault, Hook, Launch};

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
    /// failing atomics or clock reads and sees nothing new. The loop may be bounded, or read an abort word
    /// or the clock only now and then, so [`Block::push`] it before calling it deadlocked.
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

/// The registers, shared memory and local memory of one block. `Send`.
#[derive(Debug)]
pub struct Block(());

impl Block {
    pub(crate) fn new(_launch: Launch, _index: u64) -> Self {
        unimplemented!()
    }
    /// `blockIdx`.
    pub fn index(&self) -> [u32; 3] {
        unimplemented!()
    }
    /// How many warps it has. The methods below take an index under this.
    pub fn warp_count(&self) -> usize {
        unimplemented!()
    }
    /// Runs a warp until it cannot go on, or for `budget` instructions.
    pub fn run(&mut self, _warp: usize, _budget: u32, _hook: &mut dyn Hook) -> Result<Progress, Fault> {
        unimplemented!()
    }
    /// Lets a warp go round its loop `rounds` more times, in the calls of [`run`](Self::run) that follow,
    /// without parking or sleeping. A parked warp turns `Ready`. The credit ends when it changes memory.
    pub fn push(&mut self, _warp: usize, _rounds: u32) {
        unimplemented!()
    }
    /// A warp's present state.
    pub fn state(&self, _warp: usize) -> WarpState {
        unimplemented!()
    }
    /// What a parked warp polls in each round. Empty if it polls only shared memory or the clock.
    pub fn watches(&self, _warp: usize) -> &[Watch] {
        unimplemented!()
    }
    /// The PTX line at which a warp waits or goes on, for reports; `None` once it has exited.
    pub fn line(&self, _warp: usize) -> Option<u32> {
        unimplemented!()
    }
    /// Whether all warps have exited.
    pub fn is_finished(&self) -> bool {
        unimplemented!()
    }
}
