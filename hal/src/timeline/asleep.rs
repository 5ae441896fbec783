//! Symmetric memory whose addresses have no physical memory for now, because its team is asleep.
//!
//! Work on it would fault, so it is refused. While nothing sleeps, that costs a submission one load.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use symgpu_base::error::{Error, ErrorKind, Result};

use crate::platform::Platform;
use crate::raw::Address;

/// How many [`Asleep`] values the process has.
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// The sleeping segments of one platform, each named by the address of its peer offsets.
type Segments = Mutex<Vec<Address>>;

/// Refuses work on the buffers of one segment until it is dropped.
#[derive(Debug)]
pub struct Asleep(Arc<Segments>, Address);

impl Asleep {
    /// For the segment that has its peer offsets at this address.
    pub fn new(platform: &Platform, peer_offsets: Address) -> Self {
        let segments = platform.extension(Segments::default);
        segments.lock().push(peer_offsets);
        COUNT.fetch_add(1, Ordering::SeqCst);
        Self(segments, peer_offsets)
    }

    /// The error for work that is refused.
    pub fn refusal() -> Error {
        Error::new(ErrorKind::InvalidState, "the team is asleep; call Team::wake on every rank first")
    }

    /// Waits until all work that is queued now, on any stream of `platform`, is done.
    pub fn await_queued_work(platform: &Platform, timeout: Duration) -> Result<()> {
        let mut ends = Vec::new();
        for timeline in platform.activities().iter().flat_map(|activity| activity.timelines()) {
            let submitted = timeline.state.lock().submitted;
            ends.push((timeline, submitted));
        }
        let is_done = || ends.iter().all(|(timeline, end)| timeline.is_done(*end));
        platform.wait_for(&"the work on this process's streams", timeout, || Ok(is_done().then_some(())))?;
        ends.iter().for_each(|(timeline, _)| timeline.acquire());
        Ok(())
    }
}

impl Drop for Asleep {
    fn drop(&mut self) {
        self.0.lock().retain(|&segment| segment != self.1);
        COUNT.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Refuses work for which `uses` finds one of the sleeping segments.
#[inline]
pub(crate) fn require_awake(platform: &Platform, uses: impl FnOnce(&[Address]) -> bool) -> Result<()> {
    if COUNT.load(Ordering::Relaxed) == 0 {
        return Ok(());
    }
    let segments = platform.extension(Segments::default).lock().clone();
    if uses(&segments) { Err(Asleep::refusal()) } else { Ok(()) }
}
