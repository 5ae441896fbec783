//! The thread that notices dead processes, gives stream waits their deadline, keeps the kernels' copy of the host's
//! clock, and prints a failure that no call reports.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use symgpu_hal::extend::ErrorState;
use symgpu_hal::internal::{PlatformInternals, Reclaim, stop_if_exiting};
use symgpu_hal::raw::{Address, Polling, Role, Wait};
use symgpu_hal::{Error, ErrorKind, Platform, Result, Stream};

use crate::bootstrap::mesh::Mesh;
use crate::control::agreement::HostCollectives;
use crate::control::block::PeerState;
use crate::control::health::Health;
use crate::errors::died;
use crate::failure::exit;
use crate::member::Roster;
use crate::shared_gpu::wait_records::{Lease, WaitRecords, record_page};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How long the program has to get a failure from a call, before it is printed.
const REPORT_DELAY: Duration = Duration::from_secs(1);

struct State {
    health: Arc<Health>,
    roster: Arc<Roster>,
    mesh: Arc<Mesh>,
    hung_up: Vec<bool>,
    records: WaitRecords,
    failed_at: Option<Duration>,
    heap: Option<Weak<dyn Reclaim>>,
}

/// The thread owns nothing, so dropping this releases everything at once.
pub(crate) struct Watchdog(Arc<Mutex<Option<State>>>);

impl Watchdog {
    /// Simulated threads whose kernels spin need none: they cannot die alone, and their clock never stops.
    pub fn start(hosts: &HostCollectives, service: &Arc<Stream>, may_spin: bool) -> Result<Self> {
        if may_spin && hosts.roster.is_one_process() && service.platform().host().takes_turns() {
            return Ok(Self(Arc::default()));
        }
        let watchdog = Self(Arc::new(Mutex::new(Some(State {
            health: hosts.health.clone(),
            roster: hosts.roster.clone(),
            mesh: hosts.mesh.clone(),
            hung_up: vec![false; hosts.roster.members.len()],
            records: WaitRecords::new(hosts.health.clone(), service.clone()),
            failed_at: None,
            heap: None,
        }))));
        let (platform, state) = (service.platform().clone(), watchdog.0.clone());
        let watch = if platform.host().takes_turns() { watch_simulated } else { watch };
        service
            .platform()
            .host()
            .spawn(Role::Service("watchdog"), Box::new(move || watch(&platform, &state)))?;
        if !service.platform().host().takes_turns() {
            exit::register(&hosts.health);
        }
        Ok(watchdog)
    }

    /// Has the thread unmap the segments of `heap` that ranks of other processes evict.
    pub fn follow_evictions_of(&self, heap: Weak<dyn Reclaim>) {
        if let Some(state) = &mut *self.0.lock() {
            state.heap = Some(heap);
        }
    }

    /// Makes known a segment that may hold signals, with the addresses of this rank's copy.
    pub fn learn(&self, range: Range<Address>, segment: Weak<dyn Any + Send + Sync>) {
        if let Some(state) = &mut *self.0.lock() {
            state.records.learn(range, segment);
        }
    }

    /// The wait record for the next wait on `stream`. The work must keep it.
    pub fn record_for(&self, stream: &Stream) -> Result<Lease> {
        let (capturing, mut page) = (stream.is_capturing(), None);
        loop {
            let mut state = self.0.lock();
            let Some(State { records, .. }) = &mut *state else {
                return Err(Error::new(ErrorKind::InvalidState, "the team has no watchdog"));
            };
            page.iter().for_each(|page| records.add(page));
            if let Some(lease) = records.lease(stream, capturing) {
                return Ok(lease);
            }
            drop(state);
            page = Some(record_page(stream.device())?);
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _dropped_outside_the_lock = self.0.lock().take();
    }
}

fn watch(platform: &Platform, state: &Mutex<Option<State>>) {
    let _polling = Polling::begin();
    loop {
        stop_if_exiting();
        let now = platform.now();
        let act = |state: &mut State| {
            state.health.control.publish_clock(state.health.rank, now);
            state.print_unreported_failure(now);
            state.heap.iter().filter_map(Weak::upgrade).for_each(|heap| heap.follow_evictions());
            state.act(now)
        };
        let Some(wake_at) = state.lock().as_mut().map(act) else { return };
        std::thread::sleep(wake_at.map_or(POLL_INTERVAL, |time| time.saturating_sub(now).min(POLL_INTERVAL)));
    }
}

/// A simulator tells a stall by nothing being due, so here the thread wakes only when it has something to do.
fn watch_simulated(platform: &Platform, state: &Mutex<Option<State>>) {
    loop {
        let Some((wake_at, timeout)) =
            state.lock().as_mut().map(|state| (state.act(platform.now()), state.health.timeout()))
        else {
            return;
        };
        let wait = Wait::idle(&"a rank to die or a stream to stall", POLL_INTERVAL);
        platform.host().wait(wake_at.map_or(wait, |time| wait.until(time)), &mut || {
            state
                .lock()
                .as_ref()
                .is_none_or(|state| state.health.timeout() != timeout || state.needs_action())
        });
    }
}

impl State {
    fn print_unreported_failure(&mut self, now: Duration) {
        if let Err(failure) = self.health.peek()
            && now >= *self.failed_at.get_or_insert(now) + REPORT_DELAY
        {
            self.health.control.report.print_once(&failure);
        }
    }

    fn needs_action(&self) -> bool {
        self.mesh.hung_up(|rank| !self.hung_up[rank]).is_some() || self.records.needs_action()
    }

    /// Does what there is to do, and returns when to look again at the latest.
    fn act(&mut self, now: Duration) -> Option<Duration> {
        while let Some(rank) = self.mesh.hung_up(|rank| !self.hung_up[rank]) {
            self.hung_up[rank] = true;
            let control = &self.health.control;
            if control.peer_state(rank) == PeerState::Present {
                self.health
                    .fail_in_background(died(self.health.name(rank), self.roster.members[rank].process));
                control.advance_peer_state(rank, PeerState::Dead);
            }
            control.advance_peer_state(rank, PeerState::Gone);
        }
        self.records.act(now)
    }
}
