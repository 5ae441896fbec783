//! A heap's segments and blocks. It is the same on every rank, except for the addresses.

use std::collections::BTreeMap;
use std::sync::Arc;

use symgpu_hal::raw::{ALIGNMENT, Address};

use crate::heap::free_list::{FreeList, offset_of, place, segment_of};
use crate::heap::segment::Segment;

/// The size of one rank's part of a heap, as of the last collective call on it. A machine's ranks get the same figures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeapUsage {
    /// Bytes that the heap has from the driver.
    pub reserved: usize,
    /// Bytes in buffers that some rank still holds or uses.
    pub in_use: usize,
    /// The most that `in_use` has been.
    pub peak_in_use: usize,
    /// How many buffers `in_use` counts.
    pub buffers: usize,
    /// How many segments `reserved` counts.
    pub segments: usize,
}

#[derive(Default)]
pub(crate) struct AllocatorState {
    /// By number, with the alignment of their starts.
    segments: Vec<Option<(Arc<Segment>, usize)>>,
    free: FreeList,
    /// By place.
    live: BTreeMap<u64, Live>,
    pub(crate) usage: HeapUsage,
}

struct Live {
    bytes: usize,
    /// With the padding.
    taken: usize,
    address: Address,
    /// The ranks that have not retired it.
    holders: usize,
}

impl AllocatorState {
    /// Takes a block from a segment that has an attachment, or from one that has none.
    pub(crate) fn take(
        &mut self,
        bytes: usize,
        align: usize,
        attached: bool,
        holders: usize,
    ) -> Option<(Arc<Segment>, u64)> {
        let Self { segments, free, live, usage } = self;
        let suits = |number: usize| {
            segments[number]
                .as_ref()
                .is_some_and(|held| held.1 >= align && held.0.attachment().is_some() == attached)
        };
        let taken = bytes.next_multiple_of(ALIGNMENT);
        let place = free.take(taken, align, suits)?;
        let segment = segments[segment_of(place)].clone()?.0;
        live.insert(place, Live { bytes, taken, address: segment.local() + offset_of(place), holders });
        usage.in_use += taken;
        usage.peak_in_use = usage.peak_in_use.max(usage.in_use);
        usage.buffers += 1;
        Some((segment, place))
    }

    /// The segment of the live block that holds all of this range of the local copy.
    pub fn segment_holding(&self, local: Address, bytes: u64) -> Option<&Arc<Segment>> {
        self.segments.iter().enumerate().find_map(|(number, held)| {
            let (segment, _) = held.as_ref()?;
            let offset =
                local.checked_sub(segment.local()).filter(|&offset| offset < segment.bytes() as u64)?;
            let (_, live) = self.live.range(place(number, 0)..=place(number, offset as usize)).next_back()?;
            (local.checked_add(bytes)? <= live.address + live.bytes as u64).then_some(segment)
        })
    }

    /// Notes that one rank is done with a block, and returns its address if that was the last.
    pub(crate) fn retire(&mut self, place: u64) -> Option<Address> {
        let live = self.live.get_mut(&place)?;
        live.holders -= 1;
        if live.holders > 0 {
            return None;
        }
        let live = self.live.remove(&place)?;
        self.free.give(place, live.taken);
        self.usage.in_use -= live.taken;
        self.usage.buffers -= 1;
        Some(live.address)
    }

    pub(crate) fn add(&mut self, segment: Arc<Segment>, align: usize) {
        let number = self.segments.iter().position(Option::is_none).unwrap_or_else(|| {
            self.segments.push(None);
            self.segments.len() - 1
        });
        self.free.give(place(number, 0), segment.bytes());
        self.usage.reserved += segment.bytes();
        self.usage.segments += 1;
        self.segments[number] = Some((segment, align));
    }

    /// Drops the segments that hold no block, and returns their size.
    pub(crate) fn trim(&mut self) -> usize {
        let before = self.usage.reserved;
        for (number, slot) in self.segments.iter_mut().enumerate() {
            if let Some((segment, _)) = slot.take_if(|held| self.free.take_segment(number, held.0.bytes())) {
                self.usage.reserved -= segment.bytes();
                self.usage.segments -= 1;
            }
        }
        before - self.usage.reserved
    }
}
