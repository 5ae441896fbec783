//! The past accesses of each piece of memory that a later access could still race with.
//!
//! A cell is four bytes: the number of an immutable list of accesses, and a lane. The lanes in a
//! list count from the cell's, so the neighbours that one warp touched share one list.

use smallvec::SmallVec;
use symgpu_ptx::Scope;

use super::event::{Actor, Effect, Stamp};
use super::report::Cause;

/// Unordered accesses of one sort that are kept for each kernel. Dropping more can hide a race in
/// one schedule, and never invents one.
const KEPT_OF_A_KIND: usize = 4;
const LANE_BITS: u32 = 5;
const MAX_ENTRIES: usize = 1 << (u32::BITS - LANE_BITS);
const RECENT: usize = 1024;
/// Bytes of garbage that are never worth a collection.
const SMALL_GARBAGE: usize = 256 << 10;
/// The lists of `Cell::UNWRITTEN` and `Cell::WRITTEN` are empty and take these places.
const RESERVED: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cell(u32);

impl Cell {
    pub const UNWRITTEN: Self = Self(0);
    /// Written before anything else happened.
    pub const WRITTEN: Self = Self(1 << LANE_BITS);

    fn new(list: usize, lane: u8) -> Self {
        Self((list as u32) << LANE_BITS | u32::from(lane))
    }

    fn rotated(self, lanes: u8) -> Self {
        Self(self.0 & !31 | (self.0 + u32::from(lanes)) & 31)
    }

    fn list(self) -> usize {
        (self.0 >> LANE_BITS) as usize
    }

    fn lane(self) -> u8 {
        self.0 as u8 & 31
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Entry {
    stamp: u32,
    lane: u8,
    /// A strong write that a reader saw which is no longer in the list.
    seen: bool,
    /// What the memory held when the access came. For a read, any data counts as `Reused`.
    found: Contents,
    /// Ends a stored list.
    last: bool,
}

/// What a write replaces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Contents {
    /// Nothing, or what another kind of operation or another rank wrote, as in setting a buffer up.
    #[default]
    Other,
    /// What an earlier operation of the same name and rank wrote, as the next round of a protocol does.
    Reused,
    /// What the same launch wrote, so that the rounds are those of a loop.
    ReusedInLoop,
}

type List = SmallVec<[Entry; 16]>;

/// One earlier access.
#[derive(Clone, Debug)]
pub(super) struct Past {
    pub stamp: Stamp,
    pub lane: u8,
    pub rewrite: Contents,
    /// Why it conflicts with the later access, if that is certain.
    pub cause: Option<Cause>,
}

/// What one access met in one cell.
#[derive(Clone, Copy)]
pub(super) struct Outcome {
    pub cell: Cell,
    /// It races with the accesses in [`History::conflicts`].
    races: bool,
    pub unwritten: bool,
    pub rewrite: Contents,
    /// The cell had a strong write, so it may have released something.
    pub was_strong: bool,
}

impl Outcome {
    pub fn is_clean(&self) -> bool {
        !self.races && !self.unwritten
    }
}

/// An access whose outcome holds for any lane that meets the same history, seen from that lane.
#[derive(Clone, Copy)]
pub(super) struct LaneMemo {
    before: Cell,
    lane: u8,
    same_value: bool,
    /// Whether the history had no kernel's access, and so no lanes.
    laneless: bool,
    outcome: Outcome,
}

impl LaneMemo {
    /// The outcome for another lane of the same instruction, which must know what the first did.
    pub fn apply(&self, cell: Cell, lane: u8, same_value: bool) -> Option<Outcome> {
        let turn = (lane + 32 - self.lane) % 32;
        let matches = cell == self.before.rotated(turn) || (self.laneless && cell == self.before);
        (matches && same_value == self.same_value)
            .then(|| Outcome { cell: self.outcome.cell.rotated(turn), ..self.outcome })
    }
}

pub(super) struct History {
    stamps: Vec<Stamp>,
    entries: Vec<Entry>,
    /// Caches, by hash, of stamps and of lists that were stored lately.
    recent_stamps: Vec<u32>,
    recent_lists: Vec<u32>,
    /// Those of the latest access.
    conflicts: Vec<(Entry, Option<Cause>)>,
    collect_at: usize,
    overflowed: bool,
}

impl History {
    pub fn new() -> Self {
        Self {
            stamps: Vec::new(),
            entries: vec![Entry { last: true, ..Entry::default() }; RESERVED],
            recent_stamps: vec![u32::MAX; RECENT],
            recent_lists: vec![0; RECENT],
            conflicts: Vec::new(),
            collect_at: SMALL_GARBAGE,
            overflowed: false,
        }
    }

    /// Whether accesses were forgotten because the history was full.
    pub fn overflowed(&self) -> bool {
        self.overflowed
    }

    pub fn intern(&mut self, stamp: &Stamp) -> u32 {
        let place = u64::from(stamp.block) << 32 ^ u64::from(stamp.line) << 8 ^ u64::from(stamp.warp);
        let cached = &mut self.recent_stamps[bucket(mix(mix(0, place), stamp.run.started))];
        if !self.stamps.get(*cached as usize).is_some_and(|known| known.is(stamp)) {
            *cached = self.stamps.len() as u32;
            self.stamps.push(stamp.clone());
        }
        *cached
    }

    fn stamp(&self, entry: Entry) -> &Stamp {
        &self.stamps[entry.stamp as usize]
    }

    fn stored(&self, list: usize) -> &[Entry] {
        if list < RESERVED {
            return &[];
        }
        let mut end = list;
        while !self.entries[end].last {
            end += 1;
        }
        &self.entries[list..=end]
    }

    /// The cell's accesses, oldest first, with their true lanes.
    fn load(&self, cell: Cell) -> List {
        let absolute = |entry: &Entry| Entry { lane: (entry.lane + cell.lane()) % 32, last: false, ..*entry };
        self.stored(cell.list()).iter().map(absolute).collect()
    }

    fn store(&mut self, list: &mut [Entry]) -> Cell {
        let Some(last) = list.last_mut() else { return Cell::WRITTEN };
        last.last = true;
        let base_lane =
            list.iter().rev().find(|entry| self.stamp(**entry).is_kernel()).map_or(0, |entry| entry.lane);
        let mut hash = 0;
        for entry in list.iter_mut() {
            // Only kernels have lanes; any other entry reads as lane `base_lane`, which nothing looks at.
            entry.lane = if self.stamp(*entry).is_kernel() { (entry.lane + 32 - base_lane) % 32 } else { 0 };
            hash = mix(hash, u64::from(entry.stamp) << 8 | u64::from(entry.lane));
        }
        let cached = self.recent_lists[bucket(hash)] as usize;
        if self.stored(cached) == list {
            return Cell::new(cached, base_lane);
        }
        let start = self.entries.len();
        if start + list.len() > MAX_ENTRIES {
            self.overflowed = true;
            return Cell::WRITTEN;
        }
        self.entries.extend_from_slice(list);
        self.recent_lists[bucket(hash)] = start as u32;
        Cell::new(start, base_lane)
    }

    /// Reads the lists and stamps of `cells`, only to bring them into the processor's caches.
    pub fn prefetch(&self, cells: &[Cell]) {
        let first_stamps = cells.iter().map(|cell| self.entries[cell.list()].stamp as usize);
        std::hint::black_box(
            first_stamps.filter_map(|stamp| self.stamps.get(stamp)).fold(0, |all, stamp| all ^ stamp.time),
        );
    }

    /// The write whose value the cell holds, and its lane.
    pub fn last_write(&self, cell: Cell) -> Option<(&Stamp, u8)> {
        let entry =
            self.stored(cell.list()).iter().rev().find(|entry| self.stamp(**entry).mode.effect.writes())?;
        Some((self.stamp(*entry), (entry.lane + cell.lane()) % 32))
    }

    /// The accesses with which the latest one races, if it gave `outcome`. The newest comes first.
    pub fn conflicts(&self, outcome: &Outcome) -> impl Iterator<Item = Past> {
        let entries = if outcome.races { &self.conflicts[..] } else { &[] };
        entries.iter().rev().map(|&(ref entry, cause)| Past {
            cause,
            stamp: self.stamp(*entry).clone(),
            lane: entry.lane,
            rewrite: entry.found,
        })
    }

    /// Checks the actor's access against a cell, and adds it. `stamp` is its stamp, interned.
    /// `same_value` says that it is a store which changes nothing.
    pub fn access(&mut self, cell: Cell, actor: &Actor<'_>, stamp: u32, same_value: bool) -> Outcome {
        let now = actor.stamp;
        let effect = now.mode.effect;
        let (old, mut conflicts) = (self.load(cell), Vec::new());
        let mut outcome =
            Outcome { cell, races: false, unwritten: false, rewrite: Contents::Other, was_strong: false };
        let mut written = cell == Cell::WRITTEN;
        let mut kept = List::new();
        for (index, &entry) in old.iter().enumerate() {
            let past = self.stamp(entry);
            let wrote = past.mode.effect.writes();
            written |= wrote || entry.found != Contents::Other;
            if wrote {
                outcome.was_strong |= past.mode.is_strong();
                outcome.rewrite = if effect.writes() { contents(past, now) } else { Contents::Other };
            }
            let replaceable = replaces(now, past);
            let contested = (wrote || effect.writes()) && !past.is_atomic_with(now);
            let ordered = (replaceable || contested)
                && (actor.follows(past, entry.lane) || self.was_observed(entry, &old[index + 1..], actor));
            let agrees = same_value && past.mode.effect == Effect::Write && past.same_run(now);
            if contested && !ordered && !agrees {
                conflicts.push((entry, None));
            } else if contested && now.overtakes(past) {
                conflicts.push((entry, Some(Cause::MissingKernelWait)));
            } else if now.mode.non_coherent && wrote && !past.is_in(&now.run.start, entry.lane) {
                conflicts.push((entry, Some(Cause::NonCoherentLoad)));
            }
            // An atomic update observes the write before it, and so stands for it from now on.
            let absorbed = effect == Effect::Update && wrote && !contested;
            if !(replaceable && (ordered || absorbed)) || self.is_first_witness(entry, &kept) {
                kept.push(entry);
            }
        }
        if !conflicts.is_empty() {
            (outcome.races, self.conflicts) = (true, conflicts);
        }
        outcome.unwritten = !written && effect != Effect::Write && !now.mode.any_contents;
        let found = if !effect.writes() && written { Contents::Reused } else { outcome.rewrite };
        let new = Entry { stamp, lane: actor.lane, seen: false, found, last: false };
        if self.bound_length(&mut kept, new) {
            kept.push(new);
        }
        if kept != old {
            outcome.cell = self.store(&mut kept);
        }
        outcome
    }

    /// What other lanes can take over from the actor's access to `before`.
    pub fn memo(
        &self,
        before: Cell,
        actor: &Actor<'_>,
        same_value: bool,
        outcome: Outcome,
    ) -> Option<LaneMemo> {
        let mut laneless = true;
        for past in
            self.stored(before.list()).iter().map(|entry| self.stamp(*entry)).filter(|past| past.is_kernel())
        {
            laneless = false;
            if actor.tells_lanes_apart(past) {
                return None;
            }
        }
        let ordinary = outcome.is_clean() && !self.overflowed;
        ordinary.then_some(LaneMemo { before, lane: actor.lane, same_value, laneless, outcome })
    }

    /// Whether `entry` is a strong write that the actor knows to have been read. PTX orders such a
    /// write, though nothing before it, ahead of all that follows the read.
    fn was_observed(&self, entry: Entry, later: &[Entry], actor: &Actor<'_>) -> bool {
        let write = self.stamp(entry);
        write.mode.effect.writes()
            && (entry.seen
                || later.iter().any(|&reader| {
                    let read = self.stamp(reader);
                    read.mode.effect.observes()
                        && read.is_atomic_with(write)
                        && actor.follows(read, reader.lane)
                }))
    }

    /// Whether `entry` observed one of the `earlier` writes before any other read of its thread or of an
    /// earlier operation of its agent did. [`Self::was_observed`] needs such reads.
    fn is_first_witness(&self, entry: Entry, earlier: &[Entry]) -> bool {
        let read = self.stamp(entry);
        let observes =
            |reader: &Stamp, write: &Stamp| reader.mode.effect.observes() && reader.is_atomic_with(write);
        let comes_first = |other: &Stamp, lane: u8| {
            other.run.slot == read.run.slot
                && (!other.same_run(read) || (other.same_warp(read) && lane == entry.lane))
        };
        read.mode.is_strong()
            && earlier.iter().enumerate().any(|(index, &written)| {
                let write = self.stamp(written);
                let witnessed = |other: &Entry| {
                    comes_first(self.stamp(*other), other.lane) && observes(self.stamp(*other), write)
                };
                write.mode.effect.writes()
                    && !written.seen
                    && observes(read, write)
                    && !earlier[index + 1..].iter().any(witnessed)
            })
    }

    /// Keeps the list short, holding on to the accesses of threads that lie farthest apart: those are the
    /// least likely to be ordered before one later access. Returns whether `new` is worth adding.
    fn bound_length(&self, list: &mut List, new: Entry) -> bool {
        if list.len() < KEPT_OF_A_KIND {
            return true;
        }
        let now = self.stamp(new);
        let alike = |&index: &usize| {
            let past = self.stamp(list[index]);
            past.same_run(now)
                && past.mode.effect.writes() == now.mode.effect.writes()
                && past.mode.is_strong() == now.mode.is_strong()
        };
        let peers: SmallVec<[usize; 8]> = (0..list.len()).filter(alike).collect();
        if peers.len() < KEPT_OF_A_KIND {
            return true;
        }
        let closeness = |entry: Entry, among: &[usize]| {
            let (a, others) = (self.stamp(entry), among.iter().map(|&index| self.stamp(list[index])));
            others.map(|b| u8::from(a.block == b.block) << u8::from(a.warp == b.warp)).max().unwrap_or(0)
        };
        let crowded = (1..peers.len()).map(|n| (closeness(list[peers[n]], &peers[..n]), peers[n])).max();
        let Some((crowding, victim)) = crowded else { return true };
        if now.mode.effect == Effect::Read && !now.mode.is_strong() && closeness(new, &peers) >= crowding {
            return false;
        }
        let dropped = self.stamp(list.remove(victim));
        if dropped.mode.effect.observes() {
            for entry in &mut list[..victim] {
                let past = self.stamp(*entry);
                entry.seen |= past.mode.effect.writes() && past.is_atomic_with(dropped);
            }
        }
        true
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.stamps.as_slice()) + size_of_val(self.entries.as_slice())
    }

    pub fn wants_collection(&self) -> bool {
        self.bytes() > self.collect_at
    }

    /// Drops the lists and stamps that no cell names. `rewrite_cells` must pass every cell through its
    /// argument and return their number.
    pub fn collect(&mut self, rewrite_cells: impl FnOnce(&mut dyn FnMut(Cell) -> Cell) -> usize) {
        let mut old = std::mem::replace(self, Self { overflowed: self.overflowed, ..Self::new() });
        let mut moved_stamps = vec![u32::MAX; old.stamps.len()];
        // A list that has moved leaves its new place in its first entry, under an impossible lane.
        const MOVED: u8 = u8::MAX;
        let cells = rewrite_cells(&mut |cell| {
            let list = cell.list();
            if list < RESERVED {
                return cell;
            }
            if old.entries[list].lane != MOVED {
                let start = self.entries.len() as u32;
                for &entry in old.stored(list) {
                    let moved = &mut moved_stamps[entry.stamp as usize];
                    if *moved == u32::MAX {
                        *moved = self.stamps.len() as u32;
                        self.stamps.push(old.stamp(entry).clone());
                    }
                    self.entries.push(Entry { stamp: *moved, ..entry });
                }
                old.entries[list] = Entry { stamp: start, lane: MOVED, ..Entry::default() };
            }
            Cell::new(old.entries[list].stamp as usize, cell.lane())
        });
        // A collection costs about as much as what it visits, so wait for a share of that in garbage.
        let live = self.bytes();
        self.collect_at = live + SMALL_GARBAGE.max((live + cells * size_of::<Cell>()) / 2);
    }
}

/// Whether every access that would race with `past` also races with `now`, if `now` follows it.
fn replaces(now: &Stamp, past: &Stamp) -> bool {
    let (new, old) = (now.mode, past.mode);
    if !new.is_strong() {
        // A strong read must stay: it may be what orders a write before a later access.
        return new.effect.writes() || (!old.effect.writes() && !old.is_strong());
    }
    let no_wider = old.scope == Scope::Sys || (new.scope <= old.scope && old.scope >= past.common_scope(now));
    old.is_strong() && old.element == new.element && no_wider && (new.effect.writes() || !old.effect.writes())
}

fn contents(past: &Stamp, now: &Stamp) -> Contents {
    let (before, after) = (&past.run, &now.run);
    if past.same_run(now) {
        Contents::ReusedInLoop
    } else if before.agent.rank == after.agent.rank && before.operation.name == after.operation.name {
        Contents::Reused
    } else {
        Contents::Other
    }
}

fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn bucket(hash: u64) -> usize {
    (hash >> (u64::BITS - RECENT.ilog2())) as usize
}
