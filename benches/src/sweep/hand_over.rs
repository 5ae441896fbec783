//! Moving values between the threads of a team.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use symgpu::{Graph, Result, Stream, Team};

type Replays = Vec<(Stream, Graph)>;

static IN_TRANSIT: Mutex<BTreeMap<u64, Replays>> = Mutex::new(BTreeMap::new());
static NEXT_KEY: AtomicU64 = AtomicU64::new(0);

/// Gives rank 0 the replays of all ranks, and the others none. Ranks that are processes keep their own. Collective.
pub(super) fn to_first_rank(team: &Team, own: Replays) -> Result<Replays> {
    if !team.is_one_process() {
        return Ok(own);
    }
    let key = NEXT_KEY.fetch_add(1, Ordering::Relaxed);
    IN_TRANSIT.lock().insert(key, own);
    let take = |key| IN_TRANSIT.lock().remove(&key);
    let keys = team.all_gather(key).inspect_err(|_| drop(take(key)))?;
    Ok(if team.rank() == 0 { keys.into_iter().filter_map(take).flatten().collect() } else { Vec::new() })
}
