//! The thread that notices dead processes, and gives stream waits their deadline.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use symgpu_hal::extend::ErrorState;
use symgpu_hal::internal::PlatformInternals;
use symgpu_hal::raw::{Address, Role, Wait};
use symgpu_hal::{Error, ErrorKind, Platform, Result, Stream};

use crate::bootstrap::mesh::Mesh;
use crate::control::agreement::HostCollectives;
use crate::control::block::Standing;
use crate::control::health::Health;
use crate::errors::died;
use crate::member::Roster;
use crate::shared_gpu::wait_records::{Lease, WaitRecords, record_page};

const NAP: Duration = Duration::from_millis(10);

struct State {
    health: Arc<Health>,
    roster: Arc<Roster>,
    mesh: Arc<Mesh>,
    hung_up: Vec<bool>,
    records: WaitRecords,
}

/// The thread owns nothing, so dropping this releases everything at once.
pub(crate) struct Watchdog(Arc<Mutex<Option<State>>>);

impl Watchdog {
    /// Threads whose kernels spin need none: they cannot die alone, and their kernels keep their own deadlines.
    pub fn start(hosts: &HostCollectives, service: &Arc<Stream>, may_spin: bool) -> Result<Self> {
        if may_spin && hosts.roster.is_one_process() {
            return Ok(Self(Arc::default()));
        }
        let watchdog = Self(Arc::new(Mutex::new(Some(State {
            health: hosts.health.clone(),
            roster: hosts.roster.clone(),
            mesh: hosts.mesh.clone(),
            hung_up: vec![false; hosts.roster.members.len()],
            records: WaitRecords::new(hosts.health.clone(), service.clone()),
        }))));
        let (platform, state) = (service.platform().clone(), watchdog.0.clone());
        service
            .platform()
            .host()
            .spawn(Role::Service("watchdog"), Box::new(move || watch(&platform, &state)))?;
        Ok(watchdog)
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
    loop {
        let Some((alarm, timeout)) =
            state.lock().as_mut().map(|state| (state.act(platform.now()), state.health.timeout()))
        else {
            return;
        };
        let wait = Wait::idle(&"a rank to die or a stream to stall", NAP);
        platform.host().wait(alarm.map_or(wait, |alarm| wait.until(alarm)), &mut || {
            state.lock().as_ref().is_none_or(|state| state.health.timeout() != timeout || state.has_news())
        });
    }
}

impl State {
    fn has_news(&self) -> bool {
        self.mesh.hung_up(|rank| !self.hung_up[rank]).is_some() || self.records.has_news()
    }

    /// Does what there is to do, and returns when to look again at the latest.
    fn act(&mut self, now: Duration) -> Option<Duration> {
        while let Some(rank) = self.mesh.hung_up(|rank| !self.hung_up[rank]) {
            self.hung_up[rank] = true;
            let control = &self.health.control;
            if control.standing(rank) == Standing::Present {
                self.health.fail(died(self.health.name(rank), self.roster.members[rank].process));
                control.lower_standing(rank, Standing::Dead);
            }
            control.lower_standing(rank, Standing::Gone);
        }
        self.records.act(now)
    }
}
