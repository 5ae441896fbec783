//! The streams that all users of a device share.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use symgpu_base::error::{Error, ErrorKind, Result};

use crate::device::Device;
use crate::raw::Priority;
use crate::stream::queue::{Queue, Stream, StreamOptions};

/// By index, with `None` for the transfer stream. A `Stream` here would keep its device for good.
#[derive(Default)]
struct SharedStreams(Mutex<FxHashMap<Option<usize>, Arc<Queue>>>);

impl Device {
    /// How many [shared](Self::lane) there are: as many as run apart from each other and from the transfer stream.
    pub fn lane_count(&self) -> usize {
        self.info().hardware_queues.saturating_sub(1).max(1) as usize
    }

    /// One of the device's streams for compute. Every caller gets the same stream for the same index.
    #[track_caller]
    pub fn lane(&self, index: usize) -> Result<Stream> {
        self.platform().call("Device::lane", || {
            let count = self.lane_count();
            if index >= count {
                let cause = format!("there is no lane {index}: the device has {count}, numbered from 0");
                return Err(Error::new(ErrorKind::LimitExceeded, cause));
            }
            self.shared_stream(Some(index), || StreamOptions::new().label(format!("lane {index}")))
        })
    }

    /// The device's stream for copies that overlap compute. It has high priority, and every caller gets the same.
    #[track_caller]
    pub fn transfer_stream(&self) -> Result<Stream> {
        self.platform().call("Device::transfer_stream", || {
            self.shared_stream(None, || StreamOptions::new().label("transfer").priority(Priority::High))
        })
    }

    fn shared_stream(&self, key: Option<usize>, options: impl FnOnce() -> StreamOptions) -> Result<Stream> {
        let shared = self.extension::<SharedStreams>();
        let known = shared.0.lock().get(&key).cloned();
        let queue = match known {
            Some(queue) => queue,
            None => {
                let made = self.stream_with(options())?;
                shared.0.lock().entry(key).or_insert_with(|| made.queue.clone()).clone()
            }
        };
        Ok(Stream { device: self.clone(), queue })
    }
}
