//! The regions of memory that the checker watches, and their labels.

use std::collections::BTreeMap;
use std::ops::Range;

use super::history::Cell;
use super::shadow::Shadow;
use super::signal::Signal;

/// One piece of physical memory, however many addresses it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RegionId(pub(super) usize);

pub(super) struct Region {
    pub shadow: Shadow,
    /// By the offset of the word.
    pub signals: BTreeMap<u64, Signal>,
    label: String,
    /// The start, end and label of each buffer that was carved from the region.
    buffers: BTreeMap<u64, (u64, String)>,
}

impl Region {
    pub fn new(len: u64, label: String, written: bool) -> Self {
        let shadow = Shadow::new(len, if written { Cell::WRITTEN } else { Cell::UNWRITTEN });
        Self { shadow, signals: BTreeMap::new(), label, buffers: BTreeMap::new() }
    }

    pub fn set_label(&mut self, range: Range<u64>, label: String) {
        while let Some((&start, _)) =
            self.buffers.range(..range.end).next_back().filter(|(_, (end, _))| *end > range.start)
        {
            self.buffers.remove(&start);
        }
        self.buffers.insert(range.start, (range.end, label));
    }

    /// The label of the buffer in which `bytes` start, and their place in it.
    pub fn locate(&self, bytes: Range<u64>) -> (String, Range<u64>) {
        match self.buffers.range(..=bytes.start).next_back() {
            Some((start, (end, label))) if bytes.start < *end => {
                (label.clone(), bytes.start - start..bytes.end.min(*end) - start)
            }
            _ => (self.label.clone(), bytes),
        }
    }

    /// Ends the release sequences of the words that start in `range`.
    pub fn clear_signals(&mut self, range: Range<u64>) {
        while let Some((&offset, _)) = self.signals.range(range.clone()).next() {
            self.signals.remove(&offset);
        }
    }
}

/// A table whose free places are used again.
pub(super) struct Table<T> {
    items: Vec<Option<T>>,
    free: Vec<usize>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { items: Vec::new(), free: Vec::new() }
    }
}

impl<T> Table<T> {
    pub fn insert(&mut self, item: T) -> usize {
        let place = self.free.pop().unwrap_or(self.items.len());
        if place == self.items.len() {
            self.items.push(None);
        }
        self.items[place] = Some(item);
        place
    }

    pub fn remove(&mut self, place: usize) -> Option<T> {
        let item = self.items.get_mut(place)?.take()?;
        self.free.push(place);
        Some(item)
    }

    pub fn get(&self, place: usize) -> Option<&T> {
        self.items.get(place)?.as_ref()
    }

    pub fn get_mut(&mut self, place: usize) -> Option<&mut T> {
        self.items.get_mut(place)?.as_mut()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.items.iter_mut().flatten()
    }
}
