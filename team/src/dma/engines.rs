//! The few engines that all of a table's queues share.

use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::SmallVec;
use symgpu_hal::extend::Usage;
use symgpu_hal::internal::StreamInternals;
use symgpu_hal::raw::{Address, Descriptor, Direction};
use symgpu_hal::{Result, Stream, StreamOptions};

use crate::team::handle::Team;

/// A copy, then a signal. Either may be absent.
#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub to: Address,
    pub from: Address,
    pub bytes: usize,
    pub direction: Direction,
    pub signal: Option<(Address, u64)>,
}

/// Queue q runs on engine q modulo their count, which keeps its order.
pub(crate) struct Engines {
    streams: Vec<Stream>,
    /// For each queue, the number of its last work on its engine's timeline.
    last: Vec<AtomicU64>,
    max_descriptor_bytes: usize,
}

impl Engines {
    pub fn new(team: &Team, count: usize, queues: usize, role: &str) -> Result<Self> {
        let (device, backend) = (team.device(), team.platform().backend());
        let engine = |index| {
            let options =
                StreamOptions::new().timeout(team.timeout()).label(format!("DMA engine {index} ({role})"));
            Ok(Stream::owning(device, backend.create_dma_engine(device.ordinal())?, &options))
        };
        Ok(Self {
            streams: (0..count).map(engine).collect::<Result<_>>()?,
            last: (0..queues).map(|_| AtomicU64::new(0)).collect(),
            max_descriptor_bytes: backend.max_descriptor_bytes(device.ordinal()).max(1),
        })
    }

    pub fn streams(&self) -> &[Stream] {
        &self.streams
    }

    pub fn of(&self, queue: usize) -> &Stream {
        &self.streams[queue % self.streams.len()]
    }

    /// Queues `transfer`, and then sets the word of `finished`.
    ///
    /// # Safety
    ///
    /// `usage` keeps that word and the transfer's memory, whose two ranges do not overlap.
    pub unsafe fn submit(
        &self,
        queue: usize,
        usage: &Usage<'_>,
        transfer: Transfer,
        finished: Option<(Address, u64)>,
    ) -> Result<()> {
        let Transfer { to, from, bytes, direction, signal } = transfer;
        let copies = (0..bytes).step_by(self.max_descriptor_bytes).map(|offset| Descriptor::Copy {
            to: to + offset as u64,
            from: from + offset as u64,
            bytes: self.max_descriptor_bytes.min(bytes - offset),
            direction,
        });
        let signals =
            [signal, finished].into_iter().flatten().map(|(at, value)| Descriptor::Signal { at, value });
        let descriptors: SmallVec<[_; 4]> = copies.chain(signals).collect();
        let timeline = self.of(queue).timeline();
        timeline.submit(usage, |state| {
            self.last[queue].store(state.submitted, Ordering::Release);
            // SAFETY: the caller's promise, and `self` keeps the engine.
            unsafe { timeline.platform.backend().submit_dma(timeline.raw, &descriptors) }
        })
    }

    /// Whether the queue has work in flight.
    pub fn is_dirty(&self, queue: usize) -> bool {
        let timeline = self.of(queue).timeline();
        let is_done = timeline.is_done(self.last[queue].load(Ordering::Acquire));
        if is_done {
            timeline.acquire();
        }
        !is_done
    }

    /// Waits for the queue's work, unless that is known to be done.
    pub fn flush(&self, queue: usize) -> Result<()> {
        let timeline = self.of(queue).timeline();
        match self.last[queue].load(Ordering::Acquire) {
            0 => Ok(()),
            last if timeline.is_known_done(last) => {
                timeline.acquire();
                Ok(())
            }
            _ => self.of(queue).synchronize(),
        }
    }
}
