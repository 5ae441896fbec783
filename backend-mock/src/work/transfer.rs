//! Copies and fills.

use symgpu_hal::raw::{Address, Pattern};

use super::{Blocker, Context, Executor, Outcome, Step, Work};
use crate::findings::DeadlockCause;
use crate::machine::{Footprint, World};
use crate::memory::Kind;
use crate::race::Mode;
use crate::trace::OperationKind;

/// A GPU runs its internal copies and fills as small kernels.
const HELPER_BLOCK: Footprint = Footprint { threads: 128, shared_bytes: 0 };
const BYTES_PER_NANOSECOND: usize = 1000;

fn has_free_slot(world: &World, executor: &Executor) -> bool {
    world.devices[executor.device].free_slots(HELPER_BLOCK) > 0
}

fn no_free_slot(executor: &Executor) -> Vec<Blocker> {
    vec![Blocker::new(
        DeadlockCause::ResidentBlocks,
        format!("room for one block on device {}", executor.device),
    )]
}

fn finish(context: &mut Context<'_>, bytes: usize) -> Outcome {
    context.world.writes += 1;
    context.world.spend((bytes / BYTES_PER_NANOSECOND) as u64);
    Ok(Step::Done)
}

#[derive(Clone)]
pub(crate) struct Transfer {
    pub to: Address,
    pub from: Address,
    pub bytes: usize,
}

impl Transfer {
    fn stays_on_device(&self, context: &Context<'_>) -> Outcome<bool> {
        let on_device = |address| -> Outcome<bool> {
            let backing =
                &context.world.memory.backings[&context.locate("copy", address, self.bytes)?.0.backing];
            Ok(backing.kind != Kind::Pinned && backing.device == context.executor.device)
        };
        Ok(on_device(self.from)? && on_device(self.to)?)
    }

    pub(super) fn run(&self, context: &mut Context<'_>) -> Outcome {
        let (from, source) = context.locate("copy", self.from, self.bytes)?;
        let (to, target) = context.locate("copy", self.to, self.bytes)?;
        target.copy_from(to.offset, source, from.offset, self.bytes);
        // The library moves the whole of a buffer that it reallocates, whatever the program has written of it.
        let read =
            if context.origin.call == "Team::realloc" { Mode::READ.of_any_contents() } else { Mode::READ };
        context.observe("copy", read, from, self.bytes);
        context.observe("copy", Mode::WRITE, to, self.bytes);
        finish(context, self.bytes)
    }
}

impl Work for Transfer {
    fn summary(&self) -> Option<(OperationKind, &str, usize)> {
        Some((OperationKind::Copy, "copy", self.bytes))
    }

    fn step(&mut self, context: &mut Context<'_>) -> Outcome {
        if !has_free_slot(context.world, context.executor) && self.stays_on_device(context)? {
            return Ok(Step::Blocked);
        }
        self.run(context)
    }

    fn poll(&mut self, world: &mut World, executor: &Executor) -> bool {
        has_free_slot(world, executor)
    }

    fn blockers(&self, _: &World, executor: &Executor) -> Vec<Blocker> {
        no_free_slot(executor)
    }
}

#[derive(Clone)]
pub(crate) struct Fill {
    pub to: Address,
    pub pattern: Pattern,
    pub count: usize,
}

impl Fill {
    fn bytes(&self) -> usize {
        self.count.saturating_mul(self.pattern.width())
    }
}

impl Work for Fill {
    fn summary(&self) -> Option<(OperationKind, &str, usize)> {
        Some((OperationKind::Fill, "fill", self.bytes()))
    }

    fn step(&mut self, context: &mut Context<'_>) -> Outcome {
        if !has_free_slot(context.world, context.executor) {
            return Ok(Step::Blocked);
        }
        let pattern = match self.pattern {
            Pattern::U8(byte) => u32::from(byte) * 0x0101_0101,
            Pattern::U16(half) => u32::from(half) * 0x0001_0001,
            Pattern::U32(word) => word,
        };
        let (to, pages) = context.locate("fill", self.to, self.bytes())?;
        pages.fill(to.offset, self.bytes(), pattern);
        context.observe("fill", Mode::WRITE, to, self.bytes());
        finish(context, self.bytes())
    }

    fn poll(&mut self, world: &mut World, executor: &Executor) -> bool {
        has_free_slot(world, executor)
    }

    fn blockers(&self, _: &World, executor: &Executor) -> Vec<Blocker> {
        no_free_slot(executor)
    }
}
