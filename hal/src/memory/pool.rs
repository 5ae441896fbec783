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

use super::allocation::Allocation;
use super::lock::BriefMutex;
use super::{NoGrowth, Uncached};
use crate::lifetime::{Place, Reach, Timeline, Uses};
use crate::raw::{Address, Ordinal, RawPinned};
use crate::{Device, Error, ErrorKind, Platform, Result};

/// How many of a bin's newest blocks are looked at, and how many of its oldest are asked about.
const LOOK_AT: usize = 16;
const ASK_ABOUT: usize = 4;
/// Where a bin's blocks are large or many, waiting for one for as long as the driver would take keeps it flat.
const LARGE: usize = 256 << 10;
const MANY: usize = 3;
const DRIVER_TIME: Duration = Duration::from_micros(200);
/// A host that runs out of memory kills the process instead of refusing, so the pinned cache is emptied before
/// it grows past this, or past four times the most that was in use.
const PINNED_CACHE: usize = 1 << 30;
/// How long a trim, or an allocation that ran out, waits for memory to get back to the driver.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Space {
    Device,
    Pinned,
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
    state: BriefMutex<State>,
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
        Arc::new(Self { platform: platform.clone(), device, space, capacity, state: BriefMutex::default() })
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
            return Ok(Allocation::empty(&self.platform, self.place()));
        }
        let cacheable = !Uncached::is_active();
        let size = if cacheable { size_class(bytes) } else { bytes };
        let cached = || self.reuse(size, stream).or_else(|| self.await_reuse(size, stream));
        let (block, uses) = match cacheable.then(cached).flatten() {
            Some(cached) => cached,
            None => (self.grow(bytes, size, cacheable)?, Uses::default()),
        };
        self.platform.inspect(|inspector| inspector.claim(block.address(), bytes, stream.map(|on| on.raw)));
        Ok(Allocation::pooled(self, block, bytes, uses))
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
        let patience = if NoGrowth::is_active() {
            // How many blocks a step needs depends on how far the host runs ahead, which no warm-up foresees.
            self.platform.collect();
            PATIENCE
        } else if size >= LARGE || blocks() >= MANY {
            // The marker that `reuse` has just recorded takes a moment to pass, even on an idle stream.
            DRIVER_TIME
        } else {
            return None;
        };
        let mut found = None;
        self.platform.wait_briefly(patience, || {
            if found.is_none() {
                found = (0..blocks().div_ceil(ASK_ABOUT)).find_map(|_| self.reuse(size, stream));
            }
            found.is_some() || blocks() == 0
        });
        found
    }

    #[cold]
    fn grow(&self, bytes: usize, size: usize, cacheable: bool) -> Result<Block> {
        let what = if self.space == Space::Device { "device" } else { "pinned" };
        NoGrowth::check(format_args!("{bytes} bytes of {what} memory"))?;
        let _span = tracing::debug_span!("allocate from the driver", what, size).entered();
        let MemoryUsage { cached, peak_in_use, .. } = self.state.lock().usage;
        if self.space == Space::Pinned && cached > PINNED_CACHE.max(peak_in_use.saturating_mul(4)) {
            self.release_cached();
        }
        let backend = self.platform.backend();
        let ask = || match self.space {
            Space::Device => backend.allocate(self.device, size).map(BlockMemory::Device),
            Space::Pinned => backend.allocate_pinned(self.device, size).map(BlockMemory::Pinned),
        };
        if bytes as u64 > self.capacity {
            return Err(self.exhausted(bytes, what));
        }
        let is_exhaustion = |error: &Error| error.kind() == ErrorKind::OutOfMemory;
        let memory = ask()
            .or_else(|error| {
                if !is_exhaustion(&error) {
                    return Err(error);
                }
                self.platform.collect();
                self.release_cached();
                self.platform.await_frees(PATIENCE);
                ask()
            })
            .map_err(|error| match is_exhaustion(&error) {
                true => self.exhausted(bytes, what).with_code_of(&error),
                false => error,
            })?;
        let mut state = self.state.lock();
        state.usage.driver_allocations += 1;
        state.hand_out(size);
        Ok(Block { memory, size, cacheable })
    }

    fn exhausted(&self, bytes: usize, what: &str) -> Error {
        let (device, in_use) = (self.device, self.state.lock().usage.in_use);
        let cause = format!(
            "out of {what} memory on device {device}: {bytes} bytes are wanted and buffers hold {in_use}; \
             drop some, or ask for less"
        );
        Error::new(ErrorKind::OutOfMemory, cause)
    }

    #[inline]
    pub(super) fn give_back(&self, block: Block, uses: Uses) {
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

    fn release_cached(&self) {
        let mut state = self.state.lock();
        state.usage.cached = 0;
        let bins = std::mem::take(&mut state.bins);
        drop(state);
        bins.into_values().flatten().for_each(|(block, uses)| self.release(block, uses));
    }

    fn release(&self, block: Block, uses: Uses) {
        let device = self.device;
        let reach = if self.space == Space::Device { Reach::Device(device) } else { Reach::Everywhere };
        // SAFETY: no buffer or graph holds the block, and this runs once its queued uses are over.
        self.platform.free_after(uses, reach, move |backend| unsafe {
            match block.memory {
                BlockMemory::Device(address) => backend.free(device, address),
                BlockMemory::Pinned(pinned) => backend.free_pinned(device, pinned),
            }
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.release_cached();
    }
}

impl Device {
    /// What the allocator holds of this device's memory. Symmetric heaps have figures of their own.
    pub fn memory_usage(&self) -> MemoryUsage {
        self.pool(Space::Device).state.lock().usage
    }

    /// What the allocator holds of pinned memory for this device.
    pub fn pinned_usage(&self) -> MemoryUsage {
        self.pool(Space::Pinned).state.lock().usage
    }

    /// The bytes of this device's memory that the driver reports as free.
    #[track_caller]
    pub fn free_memory(&self) -> Result<u64> {
        let platform = self.platform();
        platform.call("Device::free_memory", || platform.backend().free_memory(self.ordinal()))
    }

    /// Gives cached device and pinned memory back to the driver.
    ///
    /// It waits up to two seconds. What queued work still uses then, or cannot be freed because a kernel waits
    /// for a peer, goes back later.
    pub fn trim(&self) {
        let _span = tracing::debug_span!("trim", device = self.ordinal()).entered();
        self.platform().collect();
        self.pool(Space::Device).release_cached();
        self.pool(Space::Pinned).release_cached();
        self.platform().await_frees(PATIENCE);
    }
}
