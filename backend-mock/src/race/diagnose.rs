//! Infers which ordering a race lacks, from the signals that the two sides lately exchanged.
//! Nothing here decides whether there is a race.

use std::collections::VecDeque;

use symgpu_ptx::Scope;

use super::clock::Clock;
use super::event::{Effect, Stamp};
use super::history::Past;
use super::report::{Access, AgentKind, Cause};

const REMEMBERED: usize = 512;

/// A reads-from edge: a strong read that returned the value of another thread's strong write.
pub(super) struct ReadsFrom {
    pub writer: Stamp,
    pub writer_lanes: u32,
    pub reader: Stamp,
    pub reader_lanes: u32,
    /// What the write released, at whatever scope.
    pub released: Clock,
    /// The part of that whose scope holds the reader.
    pub reachable: Clock,
    /// The reader's operation knew of the write before it began.
    pub stale: bool,
}

/// The latest edges and acquiring fences of one agent.
#[derive(Default)]
pub(super) struct SyncLog {
    edges: VecDeque<ReadsFrom>,
    fences: VecDeque<Stamp>,
}

impl SyncLog {
    /// Adds the lanes to the last edge if that is between the same instructions.
    pub fn extend_last(&mut self, writer: &Stamp, writer_lane: u8, reader: &Stamp, reader_lane: u8) -> bool {
        let again = |last: &&mut ReadsFrom| {
            last.writer.is(writer) && last.reader.same_warp(reader) && last.reader.line == reader.line
        };
        let Some(last) = self.edges.back_mut().filter(again) else { return false };
        last.writer_lanes |= 1 << writer_lane;
        last.reader_lanes |= 1 << reader_lane;
        true
    }

    pub fn add_edge(&mut self, edge: ReadsFrom) {
        remember(&mut self.edges, edge);
    }

    pub fn add_fence(&mut self, fence: Stamp) {
        if !self.edges.is_empty() {
            remember(&mut self.fences, fence);
        }
    }

    /// The widest scope at which the reader's block acquired what it read.
    fn acquired_scope(&self, reader: &Stamp) -> Option<Scope> {
        let later = |fence: &&Stamp| fence.same_block(reader) && !precedes_in_block(fence, reader);
        let fences = self.fences.iter().filter(later).map(|fence| fence.mode.scope);
        fences.chain(reader.mode.acquires().then_some(reader.mode.scope)).max()
    }
}

fn remember<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.len() == REMEMBERED {
        queue.pop_front();
    }
    queue.push_back(item);
}

fn precedes_in_block(a: &Stamp, b: &Stamp) -> bool {
    a.time <= b.phase || (a.warp == b.warp && a.time <= b.time)
}

/// How well an edge explains a race; the best explanation wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    /// A signal from the same rank, sent before the access.
    Early,
    /// As `Early`, with the access a write, which is what signals usually announce.
    EarlyForWrite,
    /// The signal and the access are unordered on the sender's own side.
    Unordered,
    /// The signal follows the access, and only its ordering is too weak.
    Weak,
    /// The signal released the access, and the receiver lost it.
    Released,
}

/// The cause of a race between `first` and `second`, and the signal that seems meant to order them.
pub(super) fn diagnose<'a>(
    first: &Past,
    second: &Past,
    sync_logs: impl Iterator<Item = &'a SyncLog>,
) -> (Cause, Option<(Access, Access)>) {
    let (a, b) = (&first.stamp, &second.stamp);
    if a.mode.is_strong() && b.mode.is_strong() {
        return (
            if a.mode.element == b.mode.element { Cause::ScopeTooNarrow } else { Cause::MixedSizes },
            None,
        );
    }
    let synchronises =
        |stamp: &Stamp| stamp.mode.is_strong() && stamp.mode.effect != Effect::Read || stamp.mode.acquires();
    let plain_beside_atomic =
        |plain: &Stamp, atomic: &Stamp| plain.is_kernel() && atomic.is_kernel() && synchronises(atomic);
    if plain_beside_atomic(a, b) || plain_beside_atomic(b, a) {
        return (Cause::NotAtomic, None);
    }

    let mut best: Option<(Evidence, Cause, &ReadsFrom)> = None;
    for sync_log in sync_logs {
        for (sender, receiver) in [(first, second), (second, first)] {
            let reaches = |edge: &&ReadsFrom| may_precede(edge, receiver);
            let mut latest = true;
            for edge in sync_log.edges.iter().rev().filter(reaches) {
                let Some((evidence, cause)) = explain(edge, sync_log, sender, receiver, latest) else {
                    continue;
                };
                latest = false;
                if best.is_none_or(|(known, ..)| evidence > known) {
                    best = Some((evidence, cause, edge));
                }
            }
        }
    }
    let unaided = without_signal(a, b);
    // Threads of one block rarely mean a signal to order them, unless it plainly does.
    let needed = if a.same_block(b) { Evidence::Weak } else { Evidence::Early };
    match best.filter(|(evidence, ..)| *evidence >= needed) {
        Some((_, cause, edge)) => {
            // A queue runs behind whoever feeds it, so what was meant to wait for it lacks a flush.
            let queued = [a, b].into_iter().find(|side| side.run.agent.kind == AgentKind::Queue);
            let cause = match (cause, queued) {
                (Cause::SignalBeforeData, Some(_)) => Cause::MissingFlush,
                (Cause::BufferReused, Some(side)) if !side.mode.effect.writes() => Cause::MissingFlush,
                _ => cause,
            };
            let side = |stamp, lanes: u32| Access::new(stamp, lanes.trailing_zeros() as u8);
            (cause, Some((side(&edge.writer, edge.writer_lanes), side(&edge.reader, edge.reader_lanes))))
        }
        None if unaided == Cause::MissingSignal
            && (a.mode.is_strong() || b.mode.is_strong())
            && a.is_kernel()
            && b.is_kernel() =>
        {
            (Cause::NotAtomic, None)
        }
        None => (unaided, None),
    }
}

/// Whether the rank that made `access` may have meant it to come after the edge.
fn may_precede(edge: &ReadsFrom, access: &Past) -> bool {
    let (read, lane, access) = (&edge.reader, access.lane, &access.stamp);
    if read.same_run(access) {
        let same_thread = read.same_warp(access) && edge.reader_lanes >> lane & 1 == 1;
        return !read.same_block(access) || access.time > if same_thread { read.time } else { read.phase };
    }
    read.run.agent.rank == access.run.agent.rank
        && (read.run.started < access.run.started)
        && (read.run.slot == access.run.slot
            || read.run.agent.kind == AgentKind::Host
            || access.run.agent.kind != AgentKind::Host)
}

/// Why `edge` failed to order the sender's access before the receiver's, if it concerns them.
fn explain(
    edge: &ReadsFrom,
    sync_log: &SyncLog,
    sender: &Past,
    receiver: &Past,
    latest: bool,
) -> Option<(Evidence, Cause)> {
    let (data, signal, reader) = (&sender.stamp, &edge.writer, &edge.reader);
    if data.is_in(&edge.released, sender.lane) {
        let needed = signal.common_scope(reader);
        let cause = match sync_log.acquired_scope(reader) {
            None => Cause::MissingAcquire,
            Some(scope) if scope < needed || !data.is_in(&edge.reachable, sender.lane) => {
                Cause::ScopeTooNarrow
            }
            Some(_) if reader.same_warp(&receiver.stamp) && edge.reader_lanes >> receiver.lane & 1 == 1 => {
                Cause::MissingAcquire
            }
            Some(_) => beside_signal(reader, &receiver.stamp),
        };
        return Some((Evidence::Released, cause));
    }

    let (from, to) = (&data.run, &receiver.stamp.run);
    let related = if from.agent.rank == to.agent.rank {
        signal.run.slot == from.slot
    } else {
        signal.run.agent.rank == from.agent.rank
    };
    if !related {
        return None;
    }
    if edge.stale {
        return (latest && signal.run.slot != reader.run.slot)
            .then_some((Evidence::Unordered, Cause::StaleSignal));
    }
    let same_thread = data.same_warp(signal) && edge.writer_lanes >> sender.lane & 1 == 1;
    let before = if data.same_run(signal) {
        data.same_block(signal) && (data.time <= signal.phase || (same_thread && data.time <= signal.time))
    } else {
        from.slot == signal.run.slot && from.tick < signal.run.tick
    };
    if before {
        return Some((Evidence::Weak, Cause::MissingRelease));
    }
    let after = if data.same_run(signal) {
        // Among threads that nothing orders, the text shows what was meant to come first.
        same_thread || (data.same_block(signal) && signal.time <= data.phase) || signal.line < data.line
    } else {
        signal.run.operation.enqueued < from.operation.enqueued
    };
    let writes = data.mode.effect.writes();
    if writes && sender.rewrite && (after || data.same_run(signal)) {
        return Some((Evidence::EarlyForWrite, Cause::BufferReused));
    }

    Some(match (after, writes) {
        (true, true) => (Evidence::EarlyForWrite, Cause::SignalBeforeData),
        (true, false) => (Evidence::Early, Cause::SignalBeforeData),
        (false, _) => (Evidence::Unordered, beside_signal(signal, data)),
    })
}

/// What is missing between the sending or receiving of a signal and an access of the same rank.
fn beside_signal(signal: &Stamp, access: &Stamp) -> Cause {
    match without_signal(signal, access) {
        // The other warps need the barrier too.
        Cause::MissingWarpSync => Cause::MissingBlockBarrier,
        cause => cause,
    }
}

/// What usually orders two accesses from these places.
fn without_signal(a: &Stamp, b: &Stamp) -> Cause {
    let kinds = [a.run.agent.kind, b.run.agent.kind];
    if a.same_warp(b) {
        Cause::MissingWarpSync
    } else if a.same_block(b) {
        Cause::MissingBlockBarrier
    } else if a.same_run(b) {
        Cause::MissingGridSync
    } else if a.run.agent.rank != b.run.agent.rank {
        Cause::MissingSignal
    } else if kinds.contains(&AgentKind::Queue) {
        let first = if a.run.operation.enqueued < b.run.operation.enqueued { a } else { b };
        if first.run.agent.kind == AgentKind::Queue { Cause::MissingFlush } else { Cause::MissingEventWait }
    } else if kinds.contains(&AgentKind::Host) {
        Cause::MissingHostSync
    } else {
        Cause::MissingEventWait
    }
}
