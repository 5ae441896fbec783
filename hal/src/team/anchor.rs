//! A hold on a team for work that runs behind its user's back.

use std::sync::Arc;

use parking_lot::Mutex;

use super::handle::Presence;
use super::ledger::Ledger;
use crate::lifetime::{Fate, Held};
use crate::raw::Address;
use crate::{Error, Result, Team};

/// Keeps this rank in its team and the heap mapped. Unlike a [`Team`], it does not keep the team from being dropped.
#[derive(Clone)]
pub(crate) struct Anchor {
    presence: Held<Presence>,
    ledger: Arc<Mutex<Ledger>>,
}

impl Team {
    pub(crate) fn anchor(&self) -> Anchor {
        Anchor { presence: self.0.presence.clone(), ledger: self.0.heap.clone() }
    }
}

impl Anchor {
    pub fn check(&self) -> Result<()> {
        self.presence.health.check()
    }

    /// As [`Team::fail`].
    pub fn fail(&self, error: Error) -> Error {
        self.presence.health.fail(error)
    }

    /// Where this rank sees `peer`'s copy of a local range, if one live buffer holds all of it.
    pub fn peer_address(&self, local: Address, bytes: u64, peer: usize) -> Option<Address> {
        let ledger = self.ledger.lock();
        let segment =
            ledger.segment_holding(local, bytes).filter(|_| peer < self.presence.health.control.size)?;
        Some(local - segment.local() + segment.address_on(peer))
    }
}
