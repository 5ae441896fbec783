//! Which parts of a heap are free. Every rank keeps a copy and makes the same changes, so all get the same places.

use std::collections::{BTreeMap, BTreeSet};

const OFFSET_BITS: u32 = 48;

/// No segment is this large, so ranges of different segments never touch.
pub(crate) const MAX_BYTES: usize = 1 << (OFFSET_BITS - 1);
pub(crate) const MAX_SEGMENTS: usize = 1 << (64 - OFFSET_BITS);

/// A segment's number and an offset in it, as one number.
pub(crate) fn place(segment: usize, offset: usize) -> u64 {
    (segment as u64) << OFFSET_BITS | offset as u64
}

pub(crate) fn segment_of(place: u64) -> usize {
    (place >> OFFSET_BITS) as usize
}

pub(crate) fn offset_of(place: u64) -> u64 {
    place & ((1 << OFFSET_BITS) - 1)
}

#[derive(Default)]
pub(crate) struct FreeList {
    by_place: BTreeMap<u64, u64>,
    by_size: BTreeSet<(u64, u64)>,
}

impl FreeList {
    /// Takes `bytes` at a multiple of `align` from the smallest range that holds them, in a segment that `suits`.
    pub fn take(&mut self, bytes: usize, align: usize, suits: impl Fn(usize) -> bool) -> Option<u64> {
        let (bytes, align) = (bytes as u64, align as u64);
        let &(size, start) = self.by_size.range((bytes, 0)..).find(|&&(size, start)| {
            start.next_multiple_of(align) + bytes <= start + size && suits(segment_of(start))
        })?;
        let taken = start.next_multiple_of(align);
        self.remove(start, size);
        self.insert(start, taken - start);
        self.insert(taken + bytes, start + size - (taken + bytes));
        Some(taken)
    }

    /// Adds a range, and merges it with its neighbours.
    pub fn give(&mut self, place: u64, bytes: usize) {
        let (mut start, mut end) = (place, place + bytes as u64);
        if let Some((&before, &size)) = self.by_place.range(..start).next_back()
            && before + size == start
        {
            self.remove(before, size);
            start = before;
        }
        if let Some(&size) = self.by_place.get(&end) {
            self.remove(end, size);
            end += size;
        }
        self.insert(start, end - start);
    }

    /// Takes a whole segment of this size out, if all of it is free.
    pub fn take_segment(&mut self, segment: usize, bytes: usize) -> bool {
        let start = place(segment, 0);
        let free = self.by_place.get(&start) == Some(&(bytes as u64));
        if free {
            self.remove(start, bytes as u64);
        }
        free
    }

    fn insert(&mut self, start: u64, size: u64) {
        if size > 0 {
            self.by_place.insert(start, size);
            self.by_size.insert((size, start));
        }
    }

    fn remove(&mut self, start: u64, size: u64) {
        self.by_place.remove(&start);
        self.by_size.remove(&(size, start));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn blocks_are_aligned_and_apart_and_merge_back(
            steps in prop::collection::vec((1usize..40, 0u32..6, any::<Option<prop::sample::Index>>()), 1..80),
        ) {
            const SEGMENT: usize = 256;
            let mut free = FreeList::default();
            (0..2).for_each(|segment| free.give(place(segment, 0), SEGMENT));
            let mut live: Vec<(u64, usize)> = Vec::new();
            for (bytes, shift, victim) in steps {
                if let Some(at) = free.take(bytes, 1 << shift, |_| true) {
                    prop_assert!(at.is_multiple_of(1 << shift) && offset_of(at) as usize + bytes <= SEGMENT);
                    let apart = |&(other, size): &(u64, usize)| at + bytes as u64 <= other || other + size as u64 <= at;
                    prop_assert!(live.iter().all(apart));
                    prop_assert!(!free.take_segment(segment_of(at), SEGMENT));
                    live.push((at, bytes));
                }
                if let Some(victim) = victim.filter(|_| !live.is_empty()) {
                    let (at, bytes) = live.swap_remove(victim.index(live.len()));
                    free.give(at, bytes);
                }
            }
            live.into_iter().for_each(|(at, bytes)| free.give(at, bytes));
            prop_assert!((0..2).all(|segment| free.take_segment(segment, SEGMENT)));
            prop_assert!(free.by_size.is_empty());
        }
    }
}
