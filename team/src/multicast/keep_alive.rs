//! Keeping a rank's copy in its multicast group after the rank has dropped the team.
//!
//! Unbinding takes the copy out of the group for all ranks, whose load-reduces would then leave it out. Ranks of one
//! process share the binding. For ranks in other processes, a thread keeps it until they have left too.

use std::sync::Arc;
use std::time::Duration;

use symgpu_hal::internal::{PlatformInternals, log_failure};
use symgpu_hal::raw::{Role, Wait};

use crate::bootstrap::mesh::Mesh;
use crate::control::block::PeerState;
use crate::control::health::Health;
use crate::team::handle::Team;

const POLL: Duration = Duration::from_millis(10);

/// Drops its value when no rank of another process can use the group any more.
pub(crate) struct KeptForPeers<T: Send + 'static> {
    value: Option<T>,
    peers: Peers,
}

#[derive(Clone)]
struct Peers {
    health: Arc<Health>,
    mesh: Arc<Mesh>,
    in_other_processes: Vec<usize>,
}

impl Peers {
    /// This rank's watchdog has ended, so only a closed socket shows that a process has died.
    fn have_left(&self) -> bool {
        self.in_other_processes.iter().all(|&peer| {
            self.health.control.peer_state(peer) >= PeerState::Gone
                || self.mesh.hung_up(|rank| rank == peer).is_some()
        })
    }
}

impl<T: Send + 'static> KeptForPeers<T> {
    pub fn new(team: &Team, value: T) -> Self {
        let hosts = &team.0.hosts;
        let in_other_processes =
            (0..team.size()).filter(|&rank| !hosts.roster.shares_process(rank)).collect();
        Self {
            value: Some(value),
            peers: Peers { health: hosts.health.clone(), mesh: hosts.mesh.clone(), in_other_processes },
        }
    }
}

impl<T: Send + 'static> Drop for KeptForPeers<T> {
    fn drop(&mut self) {
        let (control, rank) = (&self.peers.health.control, self.peers.health.rank);
        // A rank that is still in the team loses a segment only in a trim, which all ranks have agreed on.
        if control.peer_state(rank) == PeerState::Present || self.peers.have_left() {
            return;
        }
        let (value, peers) = (self.value.take(), self.peers.clone());
        let keep = move || {
            let wait = Wait::idle(&"the other ranks to leave the multicast group", POLL);
            peers.health.control.platform.host().wait(wait, &mut || peers.have_left());
            drop(value);
        };
        log_failure(control.platform.host().spawn(Role::Service("multicast keep-alive"), Box::new(keep)));
    }
}
