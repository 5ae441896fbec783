//! An all-gather between threads that have no team yet.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use symgpu_hal::{DEFAULT_TIMEOUT, Platform, Result};

use crate::bootstrap::{Interrupt, registry};
use crate::id::TeamId;

/// For each round, each rank's bytes.
type Rounds = Mutex<Vec<Vec<Option<Vec<u8>>>>>;

pub(crate) struct ThreadGather<'a> {
    platform: &'a Platform,
    rounds: Arc<Rounds>,
    round: usize,
    rank: usize,
    size: usize,
    timeout: Duration,
    interrupt: Interrupt<'a>,
}

impl<'a> ThreadGather<'a> {
    pub fn new(
        platform: &'a Platform,
        id: TeamId,
        rank: usize,
        size: usize,
        timeout: Duration,
        interrupt: Interrupt<'a>,
    ) -> Self {
        Self { platform, rounds: registry::shared(platform, id), round: 0, rank, size, timeout, interrupt }
    }

    pub fn all_gather(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        let round = self.round;
        self.round += 1;
        let mut rounds = self.rounds.lock();
        if rounds.len() == round {
            rounds.push(vec![None; self.size]);
        }
        rounds[round][self.rank] = Some(bytes.to_vec());
        drop(rounds);
        // The threads are known to be coming, so a timeout that is meant for their work must not cut the start short.
        let timeout = self.timeout.max(DEFAULT_TIMEOUT);
        self.platform.wait_for(&"the other ranks' threads to join", timeout, || {
            let interrupted = (self.interrupt)();
            let all = &self.rounds.lock()[round];
            if all.iter().all(Option::is_some) {
                return Ok(Some(all.iter().flatten().flatten().copied().collect()));
            }
            interrupted.map(|()| None)
        })
    }
}
