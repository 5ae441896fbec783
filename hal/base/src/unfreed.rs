//! Blocks that have left the cache, and whose free has to wait until no kernel waits for a peer.
//!
//! In a server that may be never, so the allocator can take them back meanwhile.

use std::collections::BTreeMap;
use std::ops::RangeBounds;

use parking_lot::Mutex;

/// The blocks of one pool, by size.
#[derive(Debug)]
pub struct Unfreed<B>(Mutex<State<B>>);

#[derive(Debug)]
struct State<B> {
    by_size: BTreeMap<usize, Vec<B>>,
    /// Whether the deferred-free queue holds a call that frees them all.
    is_queued: bool,
}

impl<B> Default for Unfreed<B> {
    fn default() -> Self {
        Self(Mutex::new(State { by_size: BTreeMap::new(), is_queued: false }))
    }
}

impl<B> Unfreed<B> {
    /// Returns whether the caller has to queue a call of [`take_all`](Self::take_all).
    pub fn add(&self, size: usize, block: B) -> bool {
        let mut state = self.0.lock();
        state.by_size.entry(size).or_default().push(block);
        !std::mem::replace(&mut state.is_queued, true)
    }

    /// The smallest block of these sizes.
    pub fn take(&self, sizes: impl RangeBounds<usize>) -> Option<B> {
        let by_size = &mut self.0.lock().by_size;
        let (&size, blocks) = by_size.range_mut(sizes).next()?;
        let block = blocks.pop();
        if blocks.is_empty() {
            by_size.remove(&size);
        }
        block
    }

    /// All of them, to free.
    pub fn take_all(&self) -> Vec<B> {
        let mut state = self.0.lock();
        state.is_queued = false;
        std::mem::take(&mut state.by_size).into_values().flatten().collect()
    }

    /// Their total size.
    pub fn bytes(&self) -> usize {
        self.0.lock().by_size.iter().map(|(size, blocks)| size * blocks.len()).sum()
    }
}
