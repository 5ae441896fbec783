//! The memory that the hosts of a team share.
//!
//! Kernels and streams see its first part too. Ranks of one process share one `Control`.

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use symgpu_hal::internal::{Allocation, DeviceInternals, PlatformInternals};
use symgpu_hal::raw::{Address, RawPinned};
use symgpu_hal::{Device, Error, Platform, Result};

use crate::control::report::FailureReport;
use crate::control::shared_memory::SharedMemory;
use crate::options::MAX_RANKS;

/// The words of one rank's message page, and of its reason for a failure.
pub(crate) const PAGE_WORDS: usize = 512;

// The pinned words. `team.cuh` knows all but the flags.
const STATUS: usize = 0;
const PEER_STATES: usize = 1;
const DEPARTURES: usize = PEER_STATES + MAX_RANKS;
/// Two words for each rank: its timeout, and its host's clock.
const TIMERS: usize = 128;
const FLAGS: usize = TIMERS + 2 * MAX_RANKS;

// The hosts' words.
const FIRST_STATUS: usize = 0;
/// A bit for each rank whose process has begun to exit.
const EXITING: usize = 1;
const SURVIVOR_MASKS: usize = 2;

/// Whether a rank still takes part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PeerState {
    Present,
    /// It has dropped the team, and may still have work queued.
    Leaving,
    /// It has dropped the team, and will do nothing more.
    Gone,
    /// Its process ended without dropping the team.
    Dead,
}

/// The two sets of stream-wait flags between each pair of ranks.
#[derive(Clone, Copy)]
pub(crate) enum FlagSet {
    Barrier,
    Pair,
}

/// A word that the device sees too.
#[derive(Clone, Copy)]
pub(crate) struct PinnedWord<'a> {
    pub host: &'a AtomicU64,
    pub address: Address,
}

pub(crate) struct Control {
    pub platform: Platform,
    pub size: usize,
    /// What each rank of this process is handing to the others.
    pub mailboxes: Vec<Mutex<Option<Arc<dyn Any + Send + Sync>>>>,
    pub report: FailureReport,
    pinned: RawPinned,
    backing: Backing,
}

enum Backing {
    Process { _pinned: Arc<Allocation>, hosts: Box<[AtomicU64]> },
    Machine(SharedMemory),
}

fn pinned_words(size: usize) -> usize {
    FLAGS + 2 * size * size
}

/// Where the hosts' words start in shared memory: on a page of their own.
fn pinned_bytes(size: usize) -> usize {
    (8 * pinned_words(size)).next_multiple_of(4096)
}

fn host_words(size: usize) -> usize {
    PAGE_WORDS * (2 + 3 * size)
}

fn shared_bytes(size: usize) -> usize {
    pinned_bytes(size) + 8 * host_words(size)
}

impl Control {
    /// For a team whose ranks are all in this process.
    pub fn in_process(device: &Device, size: usize) -> Result<Self> {
        let memory = device.allocate_pinned(8 * pinned_words(size))?;
        let host = memory.host().ok_or_else(|| Error::unsupported("the host cannot see pinned memory"))?;
        let pinned = RawPinned { host, address: memory.address };
        let hosts = (0..host_words(size)).map(|_| AtomicU64::new(0)).collect();
        let control = Self::new(device, size, pinned, Backing::Process { _pinned: memory, hosts });
        control.pinned_words().iter().for_each(|word| word.store(0, Ordering::Relaxed));
        control.platform.inspect(|inspector| {
            inspector.host_write(pinned.address, 8 * pinned_words(size));
            inspector.release(pinned.host.addr().get());
        });
        Ok(control)
    }

    /// For a team of several `processes`. One of them makes it, and the others [`open`](Self::open) it.
    pub fn create(
        device: &Device,
        size: usize,
        processes: usize,
        send: impl FnOnce(BorrowedFd<'_>) -> Result<()>,
    ) -> Result<Self> {
        let memory = SharedMemory::create(device, shared_bytes(size), processes, 1)?;
        // SAFETY: the memory holds this many bytes, and nobody else has it yet.
        unsafe { memory.pinned().host.write_bytes(0, shared_bytes(size)) };
        send(memory.descriptor()?)?;
        Ok(Self::new(device, size, memory.pinned(), Backing::Machine(memory)))
    }

    pub fn open(device: &Device, size: usize, file: impl AsFd) -> Result<Self> {
        let memory = SharedMemory::open(device, file, shared_bytes(size))?;
        Ok(Self::new(device, size, memory.pinned(), Backing::Machine(memory)))
    }

    fn new(device: &Device, size: usize, pinned: RawPinned, backing: Backing) -> Self {
        let mailboxes = (0..size).map(|_| Mutex::default()).collect();
        let (platform, report) = (device.platform().clone(), FailureReport::new(device.platform()));
        Self { platform, size, mailboxes, report, pinned, backing }
    }

    #[inline]
    fn pinned_words(&self) -> &[AtomicU64] {
        // SAFETY: the backing keeps this many aligned words, and all hosts use them atomically.
        unsafe { std::slice::from_raw_parts(self.pinned.host.as_ptr().cast(), pinned_words(self.size)) }
    }

    #[inline]
    fn host_words(&self) -> &[AtomicU64] {
        match &self.backing {
            Backing::Process { hosts, .. } => hosts,
            // SAFETY: as for the pinned words, which these follow in the memory.
            Backing::Machine(memory) => unsafe {
                let start = memory.pinned().host.add(pinned_bytes(self.size));
                std::slice::from_raw_parts(start.as_ptr().cast(), host_words(self.size))
            },
        }
    }

    #[inline]
    fn pinned_word(&self, index: usize) -> PinnedWord<'_> {
        PinnedWord { host: &self.pinned_words()[index], address: self.pinned.address + 8 * index as u64 }
    }

    /// Lets a checker know that this thread comes after the one that zeroed the words.
    pub fn adopt(&self) {
        self.platform.inspect(|inspector| inspector.acquire(self.pinned.host.addr().get()));
    }

    /// Wakes what a simulator has parked on a word that the host has just changed.
    pub fn stored(&self, word: PinnedWord<'_>) {
        // A clean-up thread may have started before the team did.
        self.adopt();
        self.platform.inspect(|inspector| inspector.host_store(word.address));
    }

    /// Zero until the team fails. `team.cuh` describes its bits.
    #[inline]
    pub fn status(&self) -> PinnedWord<'_> {
        self.pinned_word(STATUS)
    }

    /// The first status that a host saw. Kernels cannot swap atomically, so two may overwrite each other.
    pub fn first_status(&self) -> &AtomicU64 {
        &self.host_words()[FIRST_STATUS]
    }

    pub fn mark_exiting(&self, rank: usize) {
        self.host_words()[EXITING].fetch_or(1 << rank, Ordering::AcqRel);
    }

    pub fn is_exiting(&self, rank: usize) -> bool {
        self.host_words()[EXITING].load(Ordering::Acquire) >> rank & 1 == 1
    }

    /// For one attempt to gather the survivors: a bit for each caller, and those bits once the list is closed.
    pub fn survivor_masks(&self, attempt: usize) -> Option<&[AtomicU64; 2]> {
        const { assert!(MAX_RANKS <= 64) };
        self.host_words()[SURVIVOR_MASKS..PAGE_WORDS].as_chunks().0.get(attempt)
    }

    pub fn peer_state(&self, rank: usize) -> PeerState {
        match self.pinned_word(PEER_STATES + rank).host.load(Ordering::Acquire) {
            0 => PeerState::Present,
            1 => PeerState::Leaving,
            2 => PeerState::Gone,
            _ => PeerState::Dead,
        }
    }

    /// A rank's state only moves towards `Dead`.
    pub fn advance_peer_state(&self, rank: usize, peer_state: PeerState) {
        let word = self.pinned_word(PEER_STATES + rank);
        let before = word.host.fetch_max(peer_state as u64, Ordering::AcqRel);
        self.stored(word);
        if peer_state >= PeerState::Gone && before < PeerState::Gone as u64 {
            let departures = self.pinned_word(DEPARTURES);
            departures.host.fetch_add(1, Ordering::AcqRel);
            self.stored(departures);
        }
    }

    /// Whether the team has several ranks, and all but one are gone.
    pub fn has_one_rank_left(&self) -> bool {
        self.size > 1 && self.pinned_word(DEPARTURES).host.load(Ordering::Acquire) + 1 >= self.size as u64
    }

    /// The timeout of `rank` in nanoseconds. Kernels read it while they wait, so a change reaches graphs too.
    pub fn timeout(&self, rank: usize) -> PinnedWord<'_> {
        self.pinned_word(TIMERS + 2 * rank)
    }

    /// Publishes the host's clock, which leaves out stopped time, to the kernels of `rank`.
    pub fn publish_clock(&self, rank: usize, now: Duration) {
        // `Deadline` in team.cuh counts in ticks of 2^21 ns, and takes 0 for a host that has no such clock.
        let (word, ticks) = (self.pinned_word(TIMERS + 2 * rank + 1), ((now.as_nanos() >> 21) as u32).max(1));
        if word.host.swap(ticks.into(), Ordering::Relaxed) != u64::from(ticks) {
            self.stored(word);
        }
    }

    pub fn flag(&self, set: FlagSet, from: usize, to: usize) -> PinnedWord<'_> {
        self.pinned_word(FLAGS + (set as usize * self.size + to) * self.size + from)
    }

    /// For the heap segment of this number: how many of its blocks ranks have dropped in all, and the generation
    /// that was evicted last. Segments past the first 256 have none.
    pub fn segment_words(&self, number: usize) -> Option<&[AtomicU64; 2]> {
        self.page(self.size, 0).as_chunks().0.get(number)
    }

    /// Where `rank` says why it failed the team.
    pub fn reason(&self, rank: usize) -> &[AtomicU64] {
        self.page(rank, 0)
    }

    /// Where `rank` posts its part of `round`. Two pages alternate.
    #[inline]
    pub fn message_page(&self, rank: usize, round: u64) -> &[AtomicU64] {
        self.page(rank, 1 + (round % 2) as usize)
    }

    #[inline]
    fn page(&self, rank: usize, index: usize) -> &[AtomicU64] {
        &self.host_words()[PAGE_WORDS * (1 + 3 * rank + index)..][..PAGE_WORDS]
    }
}

/// Stores as much of `bytes` as fits. A later release publishes them.
#[inline]
pub(crate) fn store_bytes(words: &[AtomicU64], bytes: &[u8]) {
    for (word, chunk) in words.iter().zip(bytes.chunks(8)) {
        let mut padded = [0; 8];
        padded[..chunk.len()].copy_from_slice(chunk);
        word.store(u64::from_ne_bytes(padded), Ordering::Relaxed);
    }
}

/// Appends the first `len` bytes of `words`, or all if there are fewer.
#[inline]
pub(crate) fn load_bytes(words: &[AtomicU64], len: usize, bytes: &mut Vec<u8>) {
    let end = bytes.len().saturating_add(len);
    for word in words.iter().take(len.div_ceil(8)) {
        bytes.extend_from_slice(&word.load(Ordering::Relaxed).to_ne_bytes());
    }
    bytes.truncate(end);
}
