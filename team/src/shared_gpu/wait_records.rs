//! Giving stream waits a deadline.
//!
//! A stream sets a wait record in pinned memory before it waits, and clears it afterwards. The watchdog marks each
//! record that it sees, so one that still bears the mark has been set ever since. Once the team has failed, the watchdog
//! ends every wait whose record is set.

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustc_hash::FxHashMap;
use symgpu_hal::extend::{Held, Usage};
use symgpu_hal::internal::{Allocation, DeviceInternals, PlatformInternals, StreamInternals, log_failure};
use symgpu_hal::raw::{Address, RawStream, WordOp};
use symgpu_hal::{Device, Result, Stream};

use crate::control::block::{FlagSet, PeerState};
use crate::control::health::Health;
use crate::errors::{all_left, left, timed_out};

pub(crate) const CLEAR: u64 = 0;
pub(crate) const SET: u64 = 1;

/// How soon a wait is ended again, if somebody has changed its word before the stream looked.
const RETRY: Duration = Duration::from_millis(2);
/// How long a wait for a signal goes on once it has no peer, as the rank may signal itself. As in team.cuh.
const OWN_SIGNAL_GRACE: Duration = Duration::from_secs(1);
const RECORDS_PER_PAGE: usize = 256;
/// The bit that the watchdog sets in a record that it has seen.
const SEEN: u64 = 4;

/// What a stream waits for.
#[derive(Clone, Copy)]
pub(crate) enum Awaited {
    Barrier,
    /// This peer to take the previous post, so that the flag is free for the next.
    Credit(usize),
    /// This peer to post.
    Post(usize),
    Signal {
        address: Address,
        value: u64,
        exactly: bool,
    },
}

impl Awaited {
    /// Never zero, and with the bit for [`SEEN`] clear.
    fn encode(self) -> u64 {
        match self {
            Self::Barrier => 1,
            Self::Credit(peer) => (peer as u64) << 3 | 2,
            Self::Post(peer) => (peer as u64) << 3 | 3,
            Self::Signal { address, .. } => address,
        }
    }

    fn decode(word: u64, value: u64) -> Self {
        match word & 3 {
            1 => Self::Barrier,
            2 => Self::Credit((word >> 3) as usize),
            3 => Self::Post((word >> 3) as usize),
            _ => Self::Signal { address: word & !7, value, exactly: true },
        }
    }
}

/// Two words: what is awaited, and the value that would end a wait for a signal.
#[derive(Clone)]
pub(crate) struct WaitRecord {
    page: Arc<Allocation>,
    index: usize,
}

impl WaitRecord {
    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the page holds this record, and the host only uses it atomically.
        let words = |start: std::ptr::NonNull<u8>| unsafe {
            std::slice::from_raw_parts(start.as_ptr().cast::<AtomicU64>().add(2 * self.index), 2)
        };
        self.page.host().map_or(&[], words)
    }

    fn address(&self) -> Address {
        self.page.address + 16 * self.index as u64
    }

    fn read(&self) -> u64 {
        self.words()[0].load(Ordering::Acquire)
    }

    fn awaited(&self, word: u64) -> Awaited {
        Awaited::decode(word, self.words()[1].load(Ordering::Acquire))
    }

    pub fn set(&self, awaited: Awaited) -> impl Iterator<Item = WordOp> + use<> {
        let value = match awaited {
            Awaited::Signal { value, .. } => Some(WordOp::Write(self.address() + 8, value)),
            _ => None,
        };
        value.into_iter().chain([WordOp::Write(self.address(), awaited.encode())])
    }

    pub fn clear(&self) -> WordOp {
        WordOp::Write(self.address(), 0)
    }
}

/// A record that one stream, or one wait of a graph, has to itself.
pub(crate) type Lease = Held<Arc<WaitRecord>>;

struct Slot {
    record: Arc<WaitRecord>,
    /// When the record was marked, or its wait last ended.
    since: Duration,
    ended: bool,
    /// In place of the rank's timeout.
    timeout: Option<Duration>,
}

/// The wait records of one rank.
pub(crate) struct WaitRecords {
    health: Arc<Health>,
    service: Arc<Stream>,
    /// The segments that may hold signals, with the addresses of this rank's copies.
    segments: Vec<(Range<Address>, Weak<dyn Any + Send + Sync>)>,
    slots: Vec<Slot>,
    leases: FxHashMap<RawStream, Lease>,
}

/// A page of records, for [`WaitRecords::add`]. Allocating it may wait, so no lock is held meanwhile.
pub(crate) fn record_page(device: &Device) -> Result<Arc<Allocation>> {
    device.allocate_pinned(16 * RECORDS_PER_PAGE)
}

impl WaitRecords {
    pub fn new(health: Arc<Health>, service: Arc<Stream>) -> Self {
        Self { health, service, segments: Vec::new(), slots: Vec::new(), leases: FxHashMap::default() }
    }

    /// Makes known a segment that may hold signals.
    pub fn learn(&mut self, range: Range<Address>, segment: Weak<dyn Any + Send + Sync>) {
        self.segments.retain(|(_, segment)| segment.strong_count() > 0);
        self.segments.push((range, segment));
    }

    /// The record for the next wait on `stream`, unless all are taken.
    pub fn lease(&mut self, stream: &Stream, capturing: bool) -> Option<Lease> {
        let raw = stream.timeline().raw;
        // A stream's waits share one record. But a graph may run on any stream, also beside the one that captured it,
        // and a record has one timeout.
        let timeout = self.health.scoped_timeout();
        let is_shared = !capturing && timeout.is_none();
        if let Some(lease) = self.leases.get(&raw).filter(|_| is_shared) {
            return Some(lease.clone());
        }
        let slot = self.slots.iter_mut().find(|slot| Arc::strong_count(&slot.record) == 1)?;
        slot.timeout = timeout;
        let lease = Held::new(stream.platform(), slot.record.clone());
        if is_shared {
            self.leases.insert(raw, lease.clone());
        }
        Some(lease)
    }

    pub fn add(&mut self, page: &Arc<Allocation>) {
        self.slots.extend((0..RECORDS_PER_PAGE).map(|index| {
            let record = Arc::new(WaitRecord { page: page.clone(), index });
            record.words().iter().for_each(|word| word.store(0, Ordering::Release));
            Slot { record, since: Duration::ZERO, ended: false, timeout: None }
        }));
    }

    /// Whether [`act`](Self::act) has something to do before the time that it named.
    pub fn needs_action(&self) -> bool {
        let failed = self.health.has_failed();
        self.slots.iter().any(|slot| match slot.record.read() {
            0 => false,
            word if word & SEEN == 0 => true,
            _ if failed => !slot.ended,
            word => self.departed_peer(slot.record.awaited(word)).is_some(),
        })
    }

    /// Fails the team for waits that cannot end, ends those of a failed team, and returns when to look again.
    pub fn act(&mut self, now: Duration) -> Option<Duration> {
        (0..self.slots.len()).filter_map(|index| self.check_slot(index, now)).min()
    }

    fn check_slot(&mut self, index: usize, now: Duration) -> Option<Duration> {
        let slot = &mut self.slots[index];
        let word = Some(slot.record.read()).filter(|&word| word != 0)?;
        if word & SEEN == 0 {
            slot.record.words()[0]
                .compare_exchange(word, word | SEEN, Ordering::AcqRel, Ordering::Acquire)
                .ok()?;
            (slot.since, slot.ended) = (now, false);
        }
        let slot = &self.slots[index];
        let (awaited, rank) = (slot.record.awaited(word), self.health.rank);
        if !self.health.has_failed() {
            let deadline = slot.since.saturating_add(slot.timeout.unwrap_or(self.health.rank_timeout()));
            let is_alone = self.waits_alone(awaited);
            match self.departed_peer(awaited) {
                Some(peer) if slot.record.read() == word | SEEN => {
                    self.health.fail_in_background(left(self.health.name(rank), self.health.name(peer)))
                }
                _ if is_alone
                    && slot.record.read() == word | SEEN
                    && now >= slot.since + OWN_SIGNAL_GRACE =>
                {
                    self.health.fail_in_background(all_left(self.health.name(rank)))
                }
                _ if now >= deadline => self.health.fail_in_background(timed_out(
                    self.health.name(rank),
                    self.late_peer(awaited).map(|peer| self.health.name(peer)),
                )),
                _ => return Some(deadline),
            };
        }
        // Two ranks may want opposite values in one flag, so they try at different times.
        let retry = RETRY + RETRY / 64 * rank as u32;
        if !slot.ended || now >= slot.since + retry {
            // Tells the race checker that the stream's earlier work is ordered before the host's write.
            self.service.platform().inspect(|inspector| inspector.host_load(slot.record.address()));
            self.end(awaited);
            (self.slots[index].since, self.slots[index].ended) = (now, true);
        }
        Some(self.slots[index].since + retry)
    }

    fn end(&self, awaited: Awaited) {
        let (control, rank) = (&self.health.control, self.health.rank);
        let set = |set, from, to, value| {
            let flag = control.flag(set, from, to);
            flag.host.store(value, Ordering::Release);
            control.stored(flag);
        };
        match awaited {
            Awaited::Barrier => self.peers().for_each(|peer| {
                set(FlagSet::Barrier, rank, peer, CLEAR);
                set(FlagSet::Barrier, peer, rank, SET);
            }),
            Awaited::Credit(peer) => set(FlagSet::Pair, rank, peer, CLEAR),
            Awaited::Post(peer) => set(FlagSet::Pair, peer, rank, SET),
            Awaited::Signal { address, value, .. } => log_failure(self.overwrite(address, value)),
        }
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.health.control.size).filter(|&peer| peer != self.health.rank)
    }

    fn is_set(&self, set: FlagSet, from: usize, to: usize) -> bool {
        self.health.control.flag(set, from, to).host.load(Ordering::Acquire) == SET
    }

    fn late_peer(&self, awaited: Awaited) -> Option<usize> {
        let has_posted =
            |peer| (0..self.health.control.size).any(|to| self.is_set(FlagSet::Barrier, peer, to));
        match awaited {
            Awaited::Barrier => self.peers().find(|&peer| !has_posted(peer)),
            Awaited::Credit(peer) | Awaited::Post(peer) => Some(peer),
            Awaited::Signal { .. } => None,
        }
    }

    /// Whether no other rank is left to send an awaited signal. A simulator reports that better, as a deadlock.
    fn waits_alone(&self, awaited: Awaited) -> bool {
        matches!(awaited, Awaited::Signal { .. })
            && self.health.control.has_one_rank_left()
            && !self.service.platform().host().takes_turns()
    }

    /// A peer that is gone without having done its part.
    fn departed_peer(&self, awaited: Awaited) -> Option<usize> {
        let rank = self.health.rank;
        let mut gone = self.peers().filter(|&peer| self.health.control.peer_state(peer) >= PeerState::Gone);
        gone.find(|&peer| match awaited {
            Awaited::Barrier => self.is_set(FlagSet::Barrier, rank, peer),
            Awaited::Credit(awaited) => awaited == peer && self.is_set(FlagSet::Pair, rank, peer),
            Awaited::Post(awaited) => awaited == peer && !self.is_set(FlagSet::Pair, peer, rank),
            Awaited::Signal { .. } => false,
        })
    }

    /// The host cannot reach device memory, so ending a wait for a signal needs a stream.
    fn overwrite(&self, address: Address, value: u64) -> Result<()> {
        let mut holders = self.segments.iter().filter(|(range, _)| range.contains(&address));
        let Some(segment) = holders.find_map(|(_, segment)| segment.upgrade()) else { return Ok(()) };
        let segment = Held::new(self.service.platform(), segment);
        // SAFETY: the usage keeps the segment, and a failed team hands out no block again.
        self.service.enqueue(Usage::new().keep(&segment), |backend, stream| unsafe {
            backend.word_ops(stream, &[WordOp::Write(address, value)])
        })
    }
}
