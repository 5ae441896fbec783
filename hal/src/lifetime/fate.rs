//! Carrying a team's failure to whoever waits for its work.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::Result;

/// Something whose failure makes queued work end early with partial results, as a team's does.
///
/// A wait for such work, or for work ordered after it, returns the failure. Streams keep their fates until
/// then, so a fate should own little.
pub trait ErrorState: Send + Sync {
    /// The first failure, if there is one. This is polled, so it is quick and never blocks.
    fn check(&self) -> Result<()>;

    /// Whether its owner has been dropped. A stream then reports the failure once and works again.
    fn is_abandoned(&self) -> bool;

    /// How long its work may wait before it fails by itself.
    fn timeout(&self) -> Duration;
}

/// The fates that a stream's results depend on.
#[derive(Default)]
pub(crate) struct Watchlist(Mutex<Vec<Watched>>);

struct Watched {
    fate: Arc<dyn ErrorState>,
    /// The last work that depends on it.
    number: u64,
    reported: bool,
}

impl Watched {
    fn is_forgiven(&self) -> bool {
        self.reported && self.fate.is_abandoned()
    }
}

impl Watchlist {
    #[inline]
    pub fn add(&self, fate: &Arc<dyn ErrorState>, number: u64) {
        let mut list = self.0.lock();
        match list.iter_mut().find(|watched| Arc::ptr_eq(&watched.fate, fate)) {
            Some(watched) => watched.number = number.max(watched.number),
            None => list.push(Watched { fate: fate.clone(), number, reported: false }),
        }
    }

    pub fn fates(&self) -> Vec<Arc<dyn ErrorState>> {
        // Dropping a fate can release memory, so that happens outside the lock.
        let _forgiven: Vec<_>;
        let mut list = self.0.lock();
        _forgiven = list.extract_if(.., |watched| watched.is_forgiven()).collect();
        list.iter().map(|watched| watched.fate.clone()).collect()
    }

    /// Notes that a caller has been told of this fate's failure.
    pub fn reported(&self, fate: &Arc<dyn ErrorState>) {
        for watched in self.0.lock().iter_mut().filter(|watched| Arc::ptr_eq(&watched.fate, fate)) {
            watched.reported = true;
        }
    }

    /// Forgets the fates whose work, up to `number`, ended well.
    pub fn succeeded(&self, number: u64) {
        let _ended: Vec<_> = self.0.lock().extract_if(.., |watched| watched.number <= number).collect();
    }

    pub fn clear(&self) {
        self.succeeded(u64::MAX);
    }
}
