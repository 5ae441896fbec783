//! Letting a rank's queued work finish when its process exits.
//!
//! Dropping a team never waits, so a rank that returns from `main` right after a put would take the put with it.

use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use symgpu_hal::internal::PlatformInternals;
use symgpu_hal::raw::{Host, SystemHost, Wait};

use crate::control::block::PeerState;
use crate::control::health::Health;
use crate::errors::exited_with_work;

/// The work may wait for something that never comes, and a process that has failed must still end soon.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

static RANKS: Mutex<Vec<Weak<Health>>> = Mutex::new(Vec::new());

/// Call it once a thread of the library runs. Exit handlers run last first, so that thread then outlives this one's.
pub(crate) fn register(health: &Arc<Health>) {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler does not unwind. Only a lack of memory makes the call fail.
    HANDLER.call_once(|| _ = unsafe { libc::atexit(drain) });
    let mut ranks = RANKS.lock();
    ranks.retain(|rank| rank.strong_count() > 0);
    ranks.push(Arc::downgrade(health));
}

extern "C" fn drain() {
    // In a forked child, the lock's holder may be gone.
    let Some(ranks) = RANKS.try_lock_for(Duration::from_millis(100)).map(|ranks| ranks.clone()) else {
        return;
    };
    // They are leaked, so that no driver call is made from here.
    let mut ranks = std::mem::ManuallyDrop::new(Vec::from_iter(ranks.iter().filter_map(Weak::upgrade)));
    ranks.retain(|health| !health.process.is_parent());
    ranks.iter().for_each(|health| health.control.mark_exiting(health.rank));
    let wait = Wait::needed(&"queued work", SystemHost.now() + DRAIN_TIMEOUT);
    SystemHost.wait(wait, &mut || !ranks.iter().any(|health| would_lose_work(health)));
    for health in ranks.iter() {
        if would_lose_work(health) {
            health.fail_in_background(exited_with_work(health.name(health.rank)));
        }
        if let Err(failure) = health.peek() {
            match health.control.peer_state(health.rank) {
                PeerState::Gone => health.control.report.print_deferred(),
                _ => health.control.report.print_once(&failure),
            }
        }
    }
}

/// Whether this rank has dropped the team with work queued, and a peer remains that could need the work.
fn would_lose_work(health: &Health) -> bool {
    let control = &health.control;
    control.peer_state(health.rank) == PeerState::Leaving
        && !health.has_failed()
        && control.platform.has_deferred_drops()
        && (0..control.size)
            .any(|peer| control.peer_state(peer) < PeerState::Gone && !control.is_exiting(peer))
}
