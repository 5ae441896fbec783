//! What the ranks and teams on one card compete for.

use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use parking_lot::Mutex;

use crate::{Device, Error, ErrorKind, Priority, Result, Stream, StreamOptions};

/// The card's one record.
#[derive(Default)]
struct Record {
    taken: Mutex<Taken>,
    rank_queues: Mutex<Vec<(ThreadId, Weak<Reservation>)>>,
    service: Mutex<Weak<Stream>>,
}

#[derive(Clone, Copy, Default)]
struct Taken {
    resident_threads: u64,
    queues: u32,
}

/// A share of a card's resident blocks or hardware queues, which is returned on drop.
///
/// Work that waits for a peer holds its blocks and its queue meanwhile. If the peer's work then finds none, both
/// wait until the deadline. The record covers this process only.
#[doc(hidden)]
pub struct Reservation {
    record: Arc<Record>,
    taken: Taken,
    count: u32,
}

impl Reservation {
    /// Reserves room for as many blocks of `threads` threads as fit, within `blocks`.
    ///
    /// An eighth of the card is never given out, because copies and fills need room too.
    pub fn blocks(device: &Device, threads: u32, blocks: RangeInclusive<u32>) -> Result<Self> {
        let info = device.info();
        let each = u64::from(threads.max(1)).next_multiple_of(info.warp_size.max(1).into());
        let capacity =
            u64::from(info.multiprocessors) * u64::from(info.max_threads_per_multiprocessor) / 8 * 7;
        let record = device.extension::<Record>();
        let mut taken = record.taken.lock();
        let count = ((capacity - taken.resident_threads) / each).min((*blocks.end()).into()) as u32;
        if count < *blocks.start() {
            let cause = format!(
                "{} waiting blocks of {threads} threads do not fit on {device:?}, which has room for {count}; put \
                 fewer ranks on it, or drop what is no longer needed",
                blocks.start()
            );
            return Err(Error::new(ErrorKind::LimitExceeded, cause));
        }
        let resident_threads = u64::from(count) * each;
        taken.resident_threads += resident_threads;
        Ok(Self { record: record.clone(), taken: Taken { resident_threads, queues: 0 }, count })
    }

    /// Reserves as many hardware queues as are left, within `queues`.
    pub fn queues(device: &Device, queues: RangeInclusive<u32>) -> Result<Self> {
        let record = device.extension::<Record>();
        let mut taken = record.taken.lock();
        let capacity = device.info().hardware_queues;
        let count = (capacity - taken.queues).min(*queues.end());
        if count < *queues.start() {
            let cause = format!(
                "all {capacity} hardware queues of {device:?} are taken, and each waiting rank needs its own; put \
                 fewer ranks on it, or give the driver more queues before it starts (see docs/teams.md)"
            );
            return Err(Error::new(ErrorKind::LimitExceeded, cause));
        }
        taken.queues += count;
        Ok(Self { record: record.clone(), taken: Taken { resident_threads: 0, queues: count }, count })
    }

    /// How many blocks or queues it holds.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// The queue of the rank that `thread` runs, however many teams it is in.
    pub(super) fn rank_queue(device: &Device, thread: ThreadId) -> Result<Arc<Self>> {
        let record = device.extension::<Record>();
        let mut holders = record.rank_queues.lock();
        holders.retain(|(_, queue)| queue.strong_count() > 0);
        if let Some(queue) = holders.iter().filter(|held| held.0 == thread).find_map(|held| held.1.upgrade())
        {
            return Ok(queue);
        }
        let queue = Arc::new(Self::queues(device, 1..=1)?);
        holders.push((thread, Arc::downgrade(&queue)));
        Ok(queue)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut taken = self.record.taken.lock();
        taken.resident_threads -= self.taken.resident_threads;
        taken.queues -= self.taken.queues;
    }
}

impl std::fmt::Debug for Reservation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reservation").field("count", &self.count).finish_non_exhaustive()
    }
}

/// The stream on which all teams of a card zero memory and write tables. Nothing on it ever waits.
pub(super) fn service_stream(device: &Device) -> Result<Arc<Stream>> {
    let record = device.extension::<Record>();
    let mut service = record.service.lock();
    if let Some(stream) = service.upgrade() {
        return Ok(stream);
    }
    // Not through the safe call, where a simulator could switch to a rank that wants this lock.
    let raw = device.platform().backend().create_stream(device.ordinal(), Priority::High)?;
    let stream = Arc::new(Stream::owning(device, raw, &StreamOptions::new().label("symgpu's own")));
    *service = Arc::downgrade(&stream);
    Ok(stream)
}
