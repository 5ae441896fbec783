//! The caching allocator.
//!
//! Each block is one allocation of the driver, rounded up to a size class. A dropped block goes into its
//! class's bin with the work that still uses it, and comes out again when that work is done or is ahead on
//! the stream that asks.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use symgpu_base::error::{Error, ErrorKind, Result, log_failure};
use symgpu_base::lock::{POOL, RankedMutex};
use symgpu_base::spin_lock::SpinLock;
use symgpu_base::unfreed::Unfreed;

use crate::allocator::{Allocation, NoGrowth, Uncached};
use crate::lifetime::Place;
use crate::platform::{DEFAULT_TIMEOUT, Platform};
use crate::raw::{Address, Backend, Ordinal, RawPinned, Release};
use crate::timeline::{Timeline, Uses};

/// How many of a bin's newest blocks are looked at, and how many of its oldest are asked about.
const LOOK_AT: usize = 16;
const ASK_ABOUT: usize = 4;
/// Where a bin's blocks are large or many, waiting for one for as long as the driver would take keeps it flat.
const LARGE: usize = 256 << 10;
const MANY: usize = 3;
/// A bin of small blocks that has grown this long stands behind a stalled stream, where waiting is of no use.
const STALLED: usize = 256;
const DRIVER_TIME: Duration = Duration::from_micros(200);
/// A host that runs out of memory kills the process instead of refusing, so the pinned cache is emptied before
/// it grows past this, or past four times the most that was in use.
const PINNED_CACHE: usize = 1 << 30;
/// How long an allocation under `NoGrowth` waits for a cached block that work still uses.
const NO_GROWTH_TIME: Duration = Duration::from_secs(2);
/// How long an allocation that ran out waits for memory that may never come: a segment that a peer still uses, or a
/// free that has to wait until no kernel does.
const UNCERTAIN_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Space {
    Device,
    Pinned,
}

impl Space {
    fn name(self) -> &'static str {
        if self == Self::Device { "device" } else { "pinned" }
    }

    fn release(self) -> Release {
        if self == Self::Device { Release::DeviceMemory } else { Release::PinnedMemory }
    }
}

/// What the allocator holds of one kind of memory, in bytes rounded up to their size classes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUsage {
    /// Held by buffers and graphs.
    pub in_use: usize,
    /// The most that `in_use` has been.
    pub peak_in_use: usize,
    /// Kept for reuse.
    pub cached: usize,
    /// How many times the driver was asked for memory.
    pub driver_allocations: u64,
}

pub(crate) struct Block {
    memory: BlockMemory,
    size: usize,
    cacheable: bool,
}

#[derive(Clone, Copy)]
enum BlockMemory {
    Device(Address),
    Pinned(RawPinned),
}

impl Block {
    #[inline]
    pub fn address(&self) -> Address {
        match self.memory {
            BlockMemory::Device(address) | BlockMemory::Pinned(RawPinned { address, .. }) => address,
        }
    }

    pub fn host(&self) -> Option<NonNull<u8>> {
        match self.memory {
            BlockMemory::Device(_) => None,
            BlockMemory::Pinned(pinned) => Some(pinned.host),
        }
    }
}

pub(crate) struct Pool {
    pub platform: Platform,
    device: Ordinal,
    space: Space,
    capacity: u64,
    state: RankedMutex<State, POOL, SpinLock>,
    unfreed: Arc<Unfreed<Block>>,
}

#[derive(Default)]
struct State {
    bins: FxHashMap<usize, VecDeque<(Block, Uses)>>,
    usage: MemoryUsage,
}

impl State {
    #[inline]
    fn hand_out(&mut self, size: usize) {
        self.usage.in_use += size;
        self.usage.peak_in_use = self.usage.peak_in_use.max(self.usage.in_use);
    }
}

/// Eight classes to each doubling waste at most an eighth, and never more than 32 MiB.
#[inline]
fn size_class(bytes: usize) -> usize {
    let step = ((1 << bytes.ilog2()) / 8).clamp(512, 32 << 20);
    (bytes + step - 1) & !(step - 1)
}

/// Takes a block out of a bin whose newest is still in use.
#[inline(never)]
fn search(bin: &mut VecDeque<(Block, Uses)>, stream: Option<&Arc<Timeline>>) -> Option<(Block, Uses)> {
    let index = (0..bin.len())
        .rev()
        .take(LOOK_AT)
        .find(|&index| bin[index].1.are_known_before(stream))
        .or_else(|| bin.iter().take(ASK_ABOUT).position(|(_, uses)| uses.are_before(stream)));
    if index.is_none() {
        // Blocks behind a stalled stream must not hide the others for good.
        bin.rotate_left(ASK_ABOUT.min(bin.len()));
    }
    bin.remove(index?)
}

impl Pool {
    pub fn new(platform: &Platform, device: Ordinal, space: Space, capacity: u64) -> Arc<Self> {
        let (state, unfreed) = (RankedMutex::default(), Arc::default());
        Arc::new(Self { platform: platform.clone(), device, space, capacity, state, unfreed })
    }

    #[inline]
    pub fn place(&self) -> Place {
        match self.space {
            Space::Device => Place::Device(self.device),
            Space::Pinned => Place::Pinned,
        }
    }

    /// Memory that is free now or, given a stream, from its next work on. The caller holds no lock.
    #[inline]
    pub fn allocate(
        self: &Arc<Self>,
        bytes: usize,
        stream: Option<&Arc<Timeline>>,
    ) -> Result<Arc<Allocation>> {
        if bytes == 0 {
            return Ok(Allocation::unowned(&self.platform, self.place()));
        }
        let cacheable = !Uncached::is_active();
        let size = if cacheable { size_class(bytes) } else { bytes };
        let cached = || self.reuse(size, stream).or_else(|| self.await_reuse(size, stream));
        let (block, uses) = match cacheable.then(cached).flatten() {
            Some(cached) => cached,
            None => {
                let timeout = stream.map_or(DEFAULT_TIMEOUT, |stream| stream.timeout);
                (self.grow(bytes, size, cacheable, timeout)?, Uses::default())
            }
        };
        self.platform.inspect(|inspector| inspector.claim(block.address(), bytes, stream.map(|on| on.raw)));
        Ok(Allocation::pooled(self, block, bytes, uses.into_use_on(stream)))
    }

    #[inline]
    fn reuse(&self, size: usize, stream: Option<&Arc<Timeline>>) -> Option<(Block, Uses)> {
        let mut state = self.state.lock();
        let bin = state.bins.get_mut(&size)?;
        let cached =
            if bin.back()?.1.are_known_before(stream) { bin.pop_back() } else { search(bin, stream) }?;
        state.usage.cached -= size;
        state.hand_out(size);
        Some(cached)
    }

    /// Waits for a cached block that work still uses.
    #[cold]
    fn await_reuse(&self, size: usize, stream: Option<&Arc<Timeline>>) -> Option<(Block, Uses)> {
        let blocks = || self.state.lock().bins.get(&size).map_or(0, VecDeque::len);
        let timeout = if NoGrowth::is_active() {
            // How many blocks a step needs depends on how far the host runs ahead, which no warm-up foresees.
            self.platform.collect();
            NO_GROWTH_TIME
        } else if size >= LARGE || (MANY..STALLED).contains(&blocks()) {
            // The marker that `reuse` has just recorded takes a moment to pass, even on an idle stream.
            DRIVER_TIME
        } else {
            return None;
        };
        // Only where the driver is no way out is the whole bin searched, as that takes time in proportion to its length.
        let (mut found, most) = (None, if NoGrowth::is_active() { usize::MAX } else { 1 });
        self.platform.wait_briefly(timeout, || {
            if found.is_none() {
                found = (0..blocks().div_ceil(ASK_ABOUT).min(most)).find_map(|_| self.reuse(size, stream));
            }
            found.is_some() || blocks() == 0
        });
        found
    }

    #[cold]
    fn grow(&self, bytes: usize, size: usize, cacheable: bool, timeout: Duration) -> Result<Block> {
        NoGrowth::check(format_args!("{bytes} bytes of {} memory", self.space.name()))?;
        let _span =
            tracing::debug_span!("allocate from the driver", what = self.space.name(), size).entered();
        let MemoryUsage { cached, peak_in_use, .. } = self.usage();
        if self.space == Space::Pinned && cached > PINNED_CACHE.max(peak_in_use.saturating_mul(4)) {
            self.release_cached();
        }
        if bytes as u64 > self.capacity {
            return Err(self.exhausted(bytes));
        }
        let backend = self.platform.backend();
        let from_driver = || {
            let memory = match self.space {
                Space::Device => BlockMemory::Device(backend.allocate(self.device, size)?),
                Space::Pinned => BlockMemory::Pinned(backend.allocate_pinned(self.device, size)?),
            };
            self.state.lock().usage.driver_allocations += 1;
            Ok(Block { memory, size, cacheable })
        };
        let unfreed = |most: usize| {
            // A block whose free is about to happen is left to it.
            self.platform.frees().is_idle(&self.platform).then(|| self.unfreed.take(size..=most)).flatten()
        };
        let ask = || match unfreed(size.saturating_mul(2)) {
            Some(block) => Ok(block),
            None => from_driver().or_else(|error: Error| unfreed(usize::MAX).ok_or(error)),
        };
        let block = Block { cacheable, ..self.with_reclaim(bytes, size, timeout, ask)? };
        self.state.lock().hand_out(block.size);
        Ok(block)
    }

    /// Runs `ask`, an allocation of `bytes` that needs `missing` more to be free. While that runs out of memory, this
    /// gives the cache and idle heap segments back, and waits for what is on its way back if that would be enough.
    pub fn with_reclaim<R>(
        &self,
        bytes: usize,
        missing: usize,
        timeout: Duration,
        mut ask: impl FnMut() -> Result<R>,
    ) -> Result<R> {
        let (platform, start) = (&self.platform, self.platform.now());
        let is_exhaustion =
            |outcome: &Result<R>| outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory);
        let (mut outcome, mut from_heaps) = (ask(), 0);
        while is_exhaustion(&outcome) {
            let (reclaimable, is_device) = (platform.reclaimable(), self.space == Space::Device);
            platform.collect();
            self.release_cached();
            // Read before the attempt, so that memory which comes free in between is not missed.
            let dropped = reclaimable.dropped(self.place());
            let frees_wait = platform.backend().release_waits(self.device, self.space.release());
            let is_freeing = frees_wait && !platform.frees().is_empty();
            from_heaps = from_heaps.max(if is_device { reclaimable.evict(self.device) } else { 0 });
            outcome = ask();
            let Some(error) = outcome.as_ref().err().filter(|_| is_exhaustion(&outcome)) else { break };

            let waited = platform.now() - start;
            let uncertain = if is_freeing { missing } else { from_heaps };
            let coming = dropped + if waited < UNCERTAIN_TIME { uncertain } else { 0 };
            let free = if is_device { platform.backend().free_memory(self.device)? } else { missing as u64 };
            if waited >= timeout || coming == 0 || free + (coming as u64) < missing as u64 {
                return Err(self.exhausted(bytes).with_code_of(error));
            }
            platform.sleep((waited / 8).clamp(DRIVER_TIME, Duration::from_millis(100)));
        }
        outcome
    }

    fn exhausted(&self, bytes: usize) -> Error {
        let (device, what, reclaimable) = (self.device, self.space.name(), self.platform.reclaimable());
        let mut holders = vec![
            ("dropped buffers that queued work still uses", reclaimable.dropped(self.place()) as u64),
            ("frees that have to wait until no kernel waits for a peer", self.unfreed.bytes() as u64),
        ];
        let (in_use, mut free) = (self.usage().in_use as u64, String::new());
        if self.space == Space::Device
            && let Ok(left) = self.platform.backend().free_memory(device)
        {
            holders.push(("symmetric heaps", reclaimable.in_heaps(device) as u64));
            let known = in_use + left + holders.iter().map(|holder| holder.1).sum::<u64>();
            holders.push((
                "the driver, other libraries and other processes",
                self.capacity.saturating_sub(known),
            ));
            free = format!(", {left} are free,");
        }
        let holders = holders.iter().filter(|holder| holder.1 > 0);
        let holders: String = holders.map(|(name, bytes)| format!(", {name} {bytes}")).collect();
        let cause = format!(
            "out of {what} memory on device {device}: {bytes} bytes are wanted{free} and buffers hold {in_use}{holders}; \
             drop some, or ask for less"
        );
        Error::new(ErrorKind::OutOfMemory, cause)
    }

    pub fn usage(&self) -> MemoryUsage {
        self.state.lock().usage
    }

    #[inline]
    pub(crate) fn give_back(&self, block: Block, uses: Uses) {
        self.platform.inspect(|inspector| inspector.retire(block.address()));
        let mut state = self.state.lock();
        state.usage.in_use -= block.size;
        if block.cacheable {
            state.usage.cached += block.size;
            state.bins.entry(block.size).or_default().push_back((block, uses));
        } else {
            drop(state);
            self.release(block, uses);
        }
    }

    pub fn release_cached(&self) {
        let mut state = self.state.lock();
        state.usage.cached = 0;
        let bins = std::mem::take(&mut state.bins);
        drop(state);
        bins.into_values().flatten().for_each(|(block, uses)| self.release(block, uses));
    }

    fn release(&self, block: Block, uses: Uses) {
        let (platform, unfreed) = (self.platform.clone(), self.unfreed.clone());
        let (device, what) = (self.device, self.space.release());
        // SAFETY: no buffer or graph holds the block, and this runs once its queued uses are over.
        let free = move |backend: &dyn Backend, block: Block| unsafe {
            log_failure(match block.memory {
                BlockMemory::Device(address) => backend.free(device, address),
                BlockMemory::Pinned(pinned) => backend.free_pinned(device, pinned),
            });
        };
        self.platform.give_back_after(uses, self.place(), block.size, move || {
            if !platform.backend().release_waits(device, what) {
                free(platform.backend(), block);
            } else if unfreed.add(block.size, block) {
                platform.release(what, device, move |backend| {
                    unfreed.take_all().into_iter().for_each(|block| free(backend, block));
                    Ok(())
                });
            }
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.release_cached();
    }
}
