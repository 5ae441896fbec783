//! Moving values between the threads of a team.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use symgpu::{Graph, Result, Stream, Team};

type Replays = Vec<(Stream, Graph)>;

static SHELF: Mutex<BTreeMap<u64, Replays>> = Mutex::new(BTreeMap::new());
static TICKETS: AtomicU64 = AtomicU64::new(0);

/// Gives rank 0 the replays of all ranks, and the others none. Ranks that are processes keep their own. Collective.
pub(super) fn to_first_rank(team: &Team, own: Replays) -> Result<Replays> {
    if !team.is_one_process() {
        return Ok(own);
    }
    let ticket = TICKETS.fetch_add(1, Ordering::Relaxed);
    SHELF.lock().insert(ticket, own);
    let take = |ticket| SHELF.lock().remove(&ticket);
    let tickets = team.all_gather(ticket).inspect_err(|_| drop(take(ticket)))?;
    Ok(if team.rank() == 0 { tickets.into_iter().filter_map(take).flatten().collect() } else { Vec::new() })
}
