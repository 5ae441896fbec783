//! The recent synchronisation of one agent, which is kept only to explain races.

use std::collections::VecDeque;

use super::clock::Clock;
use super::event::Stamp;

const REMEMBERED: usize = 1024;

/// A reads-from edge: a strong read that returned the value of another thread's strong write.
pub(super) struct ReadsFrom {
    pub writer: Stamp,
    pub writer_lanes: u32,
    pub reader: Stamp,
    pub reader_lanes: u32,
    /// What the write released, at whatever scope.
    pub released: Clock,
    /// What the word's whole release sequence offers at a scope that holds the reader.
    pub reachable: Clock,
    /// The reader's operation knew of the write before it began.
    pub stale: bool,
    /// Orders it among all edges and updates.
    pub serial: u64,
}

/// An atomic update by some lanes of a warp. A read of a counter sees many, and has an edge only from the last.
pub(super) struct Update {
    pub stamp: Stamp,
    pub lanes: u32,
    pub serial: u64,
}

#[derive(Default)]
pub(super) struct SyncLog {
    pub edges: VecDeque<ReadsFrom>,
    pub updates: VecDeque<Update>,
    /// Those that acquire.
    pub fences: VecDeque<Stamp>,
}

impl SyncLog {
    /// Adds the lanes to the last edge if that is between the same instructions.
    pub fn extend_last(&mut self, writer: &Stamp, writer_lane: u8, reader: &Stamp, reader_lane: u8) -> bool {
        let again = |last: &&mut ReadsFrom| {
            last.writer.is(writer) && last.reader.same_warp(reader) && last.reader.line == reader.line
        };
        let Some(last) = self.edges.back_mut().filter(again) else { return false };
        last.writer_lanes |= 1 << writer_lane;
        last.reader_lanes |= 1 << reader_lane;
        true
    }

    pub fn add_edge(&mut self, edge: ReadsFrom) {
        remember(&mut self.edges, edge);
    }

    pub fn add_update(&mut self, update: Update) {
        remember(&mut self.updates, update);
    }

    pub fn add_fence(&mut self, fence: Stamp) {
        if !self.edges.is_empty() {
            remember(&mut self.fences, fence);
        }
    }
}

fn remember<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.len() == REMEMBERED {
        queue.pop_front();
    }
    queue.push_back(item);
}
