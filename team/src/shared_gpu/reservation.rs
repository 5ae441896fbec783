//! The hardware queues of one GPU, for which its ranks and their DMA engines compete.

use std::any::Any;
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use parking_lot::Mutex;
use symgpu_hal::internal::{DeviceInternals, StreamInternals};
use symgpu_hal::{Device, Error, ErrorKind, Priority, Result, Stream, StreamOptions};

/// One for each device.
#[derive(Default)]
struct Queues {
    taken: Mutex<u32>,
    ranks: Mutex<Vec<(ThreadId, Weak<Reservation>)>>,
    service: Mutex<Weak<Stream>>,
}

/// A share of a GPU's hardware queues, which is returned on drop.
///
/// Work that waits for a peer holds its queue meanwhile. If the peer's work lands behind it, both wait until the
/// deadline. The count covers this process only.
pub(crate) struct Reservation {
    queues: Arc<Queues>,
    count: u32,
    _user: Box<dyn Any + Send + Sync>,
}

impl Reservation {
    /// Reserves as many hardware queues as are left, within `wanted`.
    pub fn queues(device: &Device, wanted: RangeInclusive<u32>) -> Result<Self> {
        let queues = device.extension::<Queues>();
        let mut taken = queues.taken.lock();
        let capacity = device.info().hardware_queues;
        let count = (capacity - *taken).min(*wanted.end());
        if count < *wanted.start() {
            let cause = format!(
                "all {capacity} hardware queues of {device:?} are taken, and each waiting rank needs its own; put \
                 fewer ranks on it, or start the program with \
                 CUDA_DEVICE_MAX_CONNECTIONS=32 (CUDA) or GPU_MAX_HW_QUEUES=32 (ROCm)"
            );
            return Err(Error::new(ErrorKind::LimitExceeded, cause));
        }
        *taken += count;
        Ok(Self { queues: queues.clone(), count, _user: device.add_queue_user() })
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    /// The queue of the rank that `thread` runs, however many teams it is in.
    pub fn rank_queue(device: &Device, thread: ThreadId) -> Result<Arc<Self>> {
        let queues = device.extension::<Queues>();
        let mut ranks = queues.ranks.lock();
        ranks.retain(|(_, queue)| queue.strong_count() > 0);
        if let Some(queue) = ranks.iter().filter(|held| held.0 == thread).find_map(|held| held.1.upgrade()) {
            return Ok(queue);
        }
        let queue = Arc::new(Self::queues(device, 1..=1)?);
        ranks.push((thread, Arc::downgrade(&queue)));
        Ok(queue)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        *self.queues.taken.lock() -= self.count;
    }
}

/// The stream on which all teams of a GPU zero memory and write tables. Nothing on it ever waits.
pub(crate) fn service_stream(device: &Device) -> Result<Arc<Stream>> {
    let queues = device.extension::<Queues>();
    let mut service = queues.service.lock();
    if let Some(stream) = service.upgrade() {
        return Ok(stream);
    }
    // Not through the safe call, where a simulator could switch to a rank that wants this lock.
    let raw = device.platform().backend().create_stream(device.ordinal(), Priority::High)?;
    let stream = Arc::new(Stream::owning(device, raw, &StreamOptions::new().label("symgpu's own")));
    *service = Arc::downgrade(&stream);
    Ok(stream)
}
