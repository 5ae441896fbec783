//! The steps of one access: acquire, check against the history, release.

use std::ops::Range;

use smallvec::SmallVec;
use symgpu_ptx::{AccessKind as Instruction, Hazard, HazardKind, Ordering, WARP_SIZE};

use super::clock::Clock;
use super::event::{Actor, Effect, Mode, Operation, Stamp};
use super::history::{Cell, Contents, History, LaneMemo, Outcome, Past};
use super::memory::{Region, RegionId};
use super::report::Cause;
use super::signal::{BlockId, ByScope};
use super::sync_log::{ReadsFrom, SyncLog, Update};
use super::{AgentId, Checker, SHARED_MEMORY};

/// Where one lane's access lands.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub lane: u8,
    pub region: RegionId,
    pub offset: u64,
    /// It is a store of the bytes that memory already holds. Threads of one kernel may all store one
    /// value (`if (match) *found = 1`) without a report. And such a store releases nothing, since no reader
    /// can tell whether it has happened.
    pub same_value: bool,
}

/// A race of one instruction or operation, widened over the bytes that follow it and have the same race.
struct Finding {
    region: RegionId,
    bytes: Range<u64>,
    /// `None` for a read of memory that nothing wrote.
    earlier: Option<Past>,
    lane: u8,
    rewrite: Contents,
}

/// One for each place of an earlier access.
#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    #[cold]
    fn note(&mut self, region: RegionId, bytes: Range<u64>, lane: u8, outcome: &Outcome, history: &History) {
        let place = |past: &Past| {
            (past.stamp.line, past.stamp.run.operation.caller, past.stamp.run.operation.name.clone())
        };
        for earlier in history.conflicts(outcome).map(Some).chain(outcome.unwritten.then_some(None)) {
            match self
                .0
                .iter_mut()
                .find(|known| known.earlier.as_ref().map(place) == earlier.as_ref().map(place))
            {
                None => self.0.push(Finding {
                    region,
                    bytes: bytes.clone(),
                    earlier,
                    lane,
                    rewrite: outcome.rewrite,
                }),
                Some(known) if known.region == region && known.bytes.end == bytes.start => {
                    known.bytes.end = bytes.end
                }
                Some(_) => {}
            }
        }
    }
}

/// One instruction or operation on its way through the history.
struct AccessCheck<'a> {
    history: &'a mut History,
    stamp: &'a Stamp,
    interned: u32,
    serial: u64,
    block: Option<BlockId>,
    findings: Findings,
    /// An earlier lane's access, and what only that lane knew.
    memo: Option<(LaneMemo, Clock)>,
}

impl<'a> AccessCheck<'a> {
    fn new(history: &'a mut History, stamp: &'a Stamp, serial: u64, block: Option<BlockId>) -> Self {
        Self {
            interned: history.intern(stamp),
            history,
            stamp,
            serial,
            block,
            findings: Findings::default(),
            memo: None,
        }
    }

    /// The offsets of the words that a strong access keeps together.
    fn words(&self, bytes: Range<u64>) -> impl Iterator<Item = u64> + use<> {
        bytes.step_by(self.stamp.mode.element.max(1).into())
    }

    /// Remembers whose write a strong read returned, to explain a later race. Returns that write, unless the
    /// edge is known already.
    fn note_reads_from(
        &self,
        sync_log: &mut SyncLog,
        region: &Region,
        offset: u64,
        lane: u8,
        start: &Clock,
    ) -> Option<&Stamp> {
        let reader = self.stamp;
        let (writer, writer_lane) = self.history.last_write(region.shadow.get(offset))?;
        let own = writer.same_warp(reader) && writer_lane == lane;
        if !writer.mode.is_strong() || own || sync_log.extend_last(writer, writer_lane, reader, lane) {
            return None;
        }
        let signal = region.signals.get(&offset);
        let offer =
            signal.and_then(|signal| signal.offer(reader, self.block)[writer.common_scope(reader) as usize]);
        sync_log.add_edge(ReadsFrom {
            writer: writer.clone(),
            writer_lanes: 1 << writer_lane,
            reader: reader.clone(),
            reader_lanes: 1 << lane,
            released: signal.map(|signal| signal.latest.clone()).unwrap_or_default(),
            reachable: offer.cloned().unwrap_or_default(),
            stale: writer.is_in(start, writer_lane) || signal.is_some_and(|signal| signal.repeated),
            serial: self.serial,
        });
        Some(writer)
    }

    fn check_cell(&mut self, cell: Cell, target: Target, actor: &Actor<'_>) -> Outcome {
        let Target { lane, same_value, .. } = target;
        if let Some((memo, own)) = &self.memo
            && own.is(actor.own)
            && let Some(outcome) = memo.apply(cell, lane, same_value)
        {
            return outcome;
        }
        let outcome = self.history.access(cell, actor, self.interned, same_value);
        if self.block.is_some() {
            let memo = self.history.memo(cell, actor, same_value, outcome);
            self.memo = memo.map(|memo| (memo, actor.own.clone()));
        }
        outcome
    }

    fn check(&mut self, region: &mut Region, target: Target, len: u64, actor: &Actor<'_>) {
        let bytes = target.offset..target.offset + len;
        let mut previous: Option<(Cell, Outcome)> = None;
        let mut was_strong = false;
        let mut change = |piece, cell| {
            let outcome = match previous {
                Some((same, outcome)) if same == cell => outcome,
                _ => self.check_cell(cell, target, actor),
            };
            previous = Some((cell, outcome));
            was_strong |= outcome.was_strong;
            if !outcome.is_clean() {
                self.findings.note(target.region, piece, target.lane, &outcome, self.history);
            }
            outcome.cell
        };
        match region.shadow.exact(target.offset, len) {
            Some(cell) => *cell = change(bytes.clone(), *cell),
            None => region.shadow.update(bytes.clone(), &mut change),
        }
        let mode = self.stamp.mode;
        if was_strong && mode.effect == Effect::Write && !mode.is_strong() {
            region.clear_signals(bytes);
        }
    }

    /// Whether a strong store leaves the word's release sequence standing. Only an update does, or a
    /// store by the thread that wrote the word last.
    fn continues(&self, region: &Region, offset: u64, lane: u8) -> bool {
        self.stamp.mode.effect != Effect::Write
            || self
                .history
                .last_write(region.shadow.get(offset))
                .is_some_and(|(writer, writer_lane)| writer.same_warp(self.stamp) && writer_lane == lane)
    }

    fn end_sequences(&self, region: &mut Region, bytes: Range<u64>, target: Target) {
        for offset in self.words(bytes) {
            let Some(signal) = region.signals.get_mut(&offset) else { continue };
            if target.same_value {
                signal.repeated = true;
            } else if !self.continues(region, offset, target.lane) {
                region.signals.remove(&offset);
            }
        }
    }

    fn release(&self, region: &mut Region, bytes: Range<u64>, released: &ByScope) {
        for offset in self.words(bytes) {
            region.signals.entry(offset).or_default().release(self.stamp, self.block, released);
        }
    }
}

impl Checker {
    /// Checks one access of a host thread, of a stream's copy, fill, write-value or wait-value, or of a
    /// stand-in. Of a wait, only the read that ends it need be passed.
    pub fn access(
        &mut self,
        agent: AgentId,
        operation: &Operation,
        mode: Mode,
        region: RegionId,
        bytes: Range<u64>,
    ) {
        self.collect_garbage();
        let run = self.start_run(agent, operation.clone(), 0);
        let state = &mut self.agents[agent.0];
        state.finished = run.tick;
        let Some(memory) = self.regions.get_mut(region.0).filter(|_| !bytes.is_empty()) else {
            return;
        };
        let stamp = Stamp { run, block: 0, time: 1, phase: 0, line: 0, warp: 0, mode };
        let mut checking = AccessCheck::new(&mut self.history, &stamp, self.serial, None);
        let target = Target { lane: 0, region, offset: bytes.start, same_value: mode.same_value };
        if mode.is_strong() && mode.effect.observes() {
            checking.note_reads_from(&mut state.sync_log, memory, bytes.start, 0, &state.clock);
            if let Some(signal) = memory.signals.get(&bytes.start).filter(|_| mode.acquires()) {
                signal.offer(&stamp, None).into_iter().flatten().for_each(|clock| state.clock.join(clock));
            }
        }
        if mode.is_strong() && mode.effect.writes() {
            checking.end_sequences(memory, bytes.clone(), target);
        }
        let actor = Actor { stamp: &stamp, lane: 0, common: &state.clock, own: &Clock::EMPTY, warp_phase: 0 };

        checking.check(memory, target, bytes.end - bytes.start, &actor);
        if mode.releases() && !target.same_value {
            state.clock.add_finished(agent.0, state.finished);
            checking.release(memory, bytes, &std::array::from_fn(|_| state.clock.clone()));
        }
        let findings = checking.findings;
        self.record(findings, &stamp);
    }

    /// Checks one warp's instruction on global memory, lane after lane. A multimem instruction has a
    /// target for each lane and member.
    pub fn global(&mut self, id: BlockId, access: &symgpu_ptx::Access<'_>, targets: &[Target]) {
        let effect = match access.kind {
            Instruction::Load | Instruction::MultimemLoad(_) => Effect::Read,
            Instruction::Store | Instruction::MultimemStore => Effect::Write,
            Instruction::Atomic(_) => Effect::Update,
            Instruction::Reduce(_) | Instruction::MultimemReduce(_) => Effect::Reduce,
        };
        let mode = Mode {
            effect,
            ordering: access.ordering,
            scope: access.scope,
            element: access.element_size as u8,
            non_coherent: access.non_coherent,
            // A wider store is data. Giving each a release would cost a clock for every word.
            idiom: self.accepts_idioms
                && matches!(access.ordering, Ordering::Volatile | Ordering::Relaxed)
                && (effect == Effect::Read || access.size <= 8),
            ..Mode::READ
        };
        self.warp_access(id, access.site, mode, access.size.into(), targets);
    }

    /// Checks one warp's instruction on its block's shared memory.
    pub fn shared(&mut self, id: BlockId, access: &symgpu_ptx::Access<'_>) {
        let Some(region) = self.blocks.get(id.place).and_then(|block| block.shared) else { return };
        let target = |lane: usize| Target {
            lane: lane as u8,
            region,
            offset: access.addresses[lane],
            same_value: matches!(access.kind, Instruction::Store) && access.same_value.0 >> lane & 1 == 1,
        };
        let targets: SmallVec<[Target; WARP_SIZE]> = access.site.lanes.map(target).collect();
        self.global(id, access, &targets);
    }

    /// Records a conflict with an asynchronous copy, which the interpreter has found.
    pub fn hazard(&mut self, id: BlockId, hazard: &Hazard) {
        let Some(block) = self.blocks.get(id.place) else { return };
        let [earlier, now] = hazard.sides.map(|(site, writes)| Past {
            stamp: block.stamp(site, if writes { Mode::WRITE } else { Mode::READ }),
            lane: site.lanes.0.trailing_zeros() as u8,
            rewrite: Contents::Other,
            cause: Some(match hazard.kind {
                HazardKind::MissingWait => Cause::MissingCopyWait,
                HazardKind::MissingProxyFence => Cause::MissingProxyFence,
            }),
        });
        self.races.add(Some(earlier), now, (SHARED_MEMORY.into(), hazard.bytes.clone()), &self.agents);
    }

    pub(super) fn warp_access(
        &mut self,
        id: BlockId,
        site: symgpu_ptx::Site,
        mode: Mode,
        size: u64,
        targets: &[Target],
    ) {
        self.collect_garbage();
        self.prefetch(targets);
        self.serial += 1;
        let Some(block) = self.blocks.get_mut(id.place) else { return };
        let stamp = block.stamp(site, mode);
        let state = &mut self.agents[stamp.run.slot];
        let mut checking = AccessCheck::new(&mut self.history, &stamp, self.serial, Some(id));
        let (observes, announces) =
            (mode.is_strong() && mode.effect.observes(), mode.is_strong() && mode.effect.writes());
        for (index, &target) in targets.iter().enumerate() {
            if !mode.is_strong() && !mode.effect.writes() && block.repeats(stamp.warp, &targets[..=index]) {
                continue;
            }
            let Some(memory) = self.regions.get_mut(target.region.0) else { continue };
            let (lane, bytes) = (target.lane, target.offset..target.offset + size);
            if observes {
                let writer =
                    checking.note_reads_from(&mut state.sync_log, memory, target.offset, lane, &state.clock);
                // A kernel's start and end act as fences, so the work before the writer's kernel precedes the work
                // after the reader's.
                if let (Some(writer), Some((_, after))) = (writer, &mut state.kernel)
                    && writer.is_atomic_with(&stamp)
                    && !writer.mode.early
                {
                    after.join(&writer.run.start);
                }
                for signal in checking.words(bytes.clone()).filter_map(|offset| memory.signals.get(&offset)) {
                    block.observe(&stamp, lane, signal.offer(&stamp, Some(id)));
                }
                if mode.idiom
                    && let Some((writer, _)) = checking.history.last_write(memory.shadow.get(target.offset))
                {
                    block.observe(&stamp, lane, [Some(&writer.before_last_barrier()), None, None]);
                }
            }
            if announces {
                checking.end_sequences(memory, bytes.clone(), target);
            }
            let actor = block.actor(&stamp, lane);
            if mode.ordering == Ordering::Volatile && observes {
                checking.check(
                    memory,
                    target,
                    size,
                    &Actor { own: &block.uncached_view(&stamp, lane), ..actor },
                );
            } else {
                checking.check(memory, target, size, &actor);
            }
            if announces
                && !target.same_value
                && let Some(released) = block.released(&stamp, lane)
            {
                checking.release(memory, bytes, &released);
            }
        }
        if matches!(mode.effect, Effect::Update | Effect::Reduce) {
            state.sync_log.add_update(Update {
                stamp: stamp.clone(),
                lanes: site.lanes.0,
                serial: self.serial,
            });
        }
        if mode.is_strong() {
            block.advance(stamp.warp);
        }
        let findings = checking.findings;
        self.record(findings, &stamp);
    }

    /// Lanes that lie far apart each miss the processor's caches. In loops this short the misses overlap.
    fn prefetch(&self, targets: &[Target]) {
        let [first, .., last] = targets else { return };
        let scattered = first.offset.abs_diff(last.offset) > 4096;
        if let Some(region) = self.regions.get(first.region.0).filter(|_| scattered) {
            let cells: SmallVec<[Cell; WARP_SIZE]> =
                targets.iter().map(|lane| region.shadow.get(lane.offset)).collect();
            self.history.prefetch(&cells);
        }
    }

    fn record(&mut self, findings: Findings, stamp: &Stamp) {
        for Finding { region, bytes, earlier, lane, rewrite } in findings.0 {
            let memory = self.regions.get(region.0).map(|region| region.locate(bytes)).unwrap_or_default();
            let found = if earlier.is_some() { &mut self.races } else { &mut self.unwritten };
            found.add(
                earlier,
                Past { stamp: stamp.clone(), lane, rewrite, cause: None },
                memory,
                &self.agents,
            );
        }
    }

    fn collect_garbage(&mut self) {
        if self.history.wants_collection() {
            let regions = self.regions.iter_mut();
            self.history.collect(|mut moved| regions.map(|region| region.shadow.rewrite(&mut moved)).sum());
        }
    }
}
