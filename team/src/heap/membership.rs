//! What keeps a rank in its team after its handles are gone.

use std::sync::Arc;

use parking_lot::Mutex;
use symgpu_hal::extend::Held;
use symgpu_hal::raw::Address;
use symgpu_hal::{Error, Result};

use crate::control::health::Health;
use crate::failure::watchdog::Watchdog;
use crate::heap::eviction::Allocator;
use crate::heap::segment::Segment;

/// What lives while this rank can still do something for its peers: through a handle, a buffer, work or a graph.
pub(crate) struct Membership {
    pub health: Arc<Health>,
    /// `Team::state` of the device header.
    pub state: Arc<Segment>,
    /// The places of blocks that this rank is done with, and has not told the others of.
    pub retired: Mutex<Vec<u64>>,
    pub watchdog: Watchdog,
    /// Each [`KeepAlive`] has a clone, which counts them.
    pub dma_proxies: Arc<()>,
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.health.leave();
    }
}

/// Keeps this rank in its team and the heap mapped. Unlike a team's handle, it does not keep the team from being dropped.
#[derive(Clone)]
pub(crate) struct KeepAlive {
    pub membership: Held<Membership>,
    pub _counted: Arc<()>,
    pub allocator: Arc<Allocator>,
}

impl KeepAlive {
    /// The failure, for a thread that cannot tell the program.
    pub fn peek(&self) -> Result<()> {
        self.membership.health.peek()
    }

    /// Fails the team unless it has failed already, and returns the failure that is kept.
    pub fn fail(&self, error: Error) -> Error {
        self.membership.health.fail_in_background(error)
    }

    /// Where this rank sees `peer`'s copy of a local range, if one live buffer holds all of it.
    pub fn peer_address(&self, local: Address, bytes: u64, peer: usize) -> Option<Address> {
        let allocator = self.allocator.lock();
        let segment =
            allocator.segment_holding(local, bytes).filter(|_| peer < self.membership.health.control.size)?;
        segment.peer_address(local, bytes, peer).ok()
    }
}
