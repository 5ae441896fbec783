//! Forming a team, from nothing but an all-gather of bytes.
//!
//! The ranks introduce themselves, connect their processes and map the control block. From then on they meet on
//! that block. Every step ends in an agreement, and no step waits for a peer outside the all-gather.

use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use symgpu_hal::extend::Serial;
use symgpu_hal::internal::{DeviceInternals, PlatformInternals};
use symgpu_hal::{Device, Error, ErrorKind, Result, Stream};

use crate::bootstrap::gather::{AllGather, gather_values};
use crate::bootstrap::mesh::Mesh;
use crate::bootstrap::registry;
use crate::bootstrap::socket::Listener;
use crate::control::agreement::HostCollectives;
use crate::control::block::Control;
use crate::control::health::Health;
use crate::errors::renumber;
use crate::heap::collective::Heap;
use crate::heap::eviction::Allocator;
use crate::heap::segment::{PAGE, least_common_multiple};
use crate::id::TeamId;
use crate::member::{Member, Roster};
use crate::options::{NodeTransport, TeamOptions};
use crate::shared_gpu::reservation::{Reservation, service_stream};
use crate::team::handle::{Rank, Team};
use crate::team::initialise::initialise;
use crate::team::preload::Preload;

/// The teams that have come out of one call of `Team::threads`.
pub(crate) type ThreadGroup = Arc<Mutex<GroupState>>;

#[derive(Default)]
pub(crate) struct GroupState {
    pub ranks: Vec<Weak<Health>>,
    /// What fails them all, those still to come too.
    pub failure: Option<Error>,
}

/// What a team passes on to those that are split off it.
#[derive(Clone)]
pub(crate) struct Parent {
    pub thread: ThreadId,
    pub group: Option<ThreadGroup>,
    pub queue: Option<Arc<Reservation>>,
    /// The team that the others came from, and each rank's number in it.
    pub origin: Option<(TeamId, Vec<usize>)>,
    /// For one machine's part of a larger team: each rank's number in that.
    pub names: Option<Vec<usize>>,
}

impl Parent {
    /// For a team that the calling thread joins.
    pub fn new() -> Self {
        Self { thread: std::thread::current().id(), group: None, queue: None, origin: None, names: None }
    }
}

/// One rank's part in forming a team.
pub(crate) struct TeamBuilder<'a, 'g> {
    pub rank: usize,
    pub size: usize,
    /// For one machine's part of a larger team, what errors call each rank. Otherwise it is empty.
    pub names: &'a [usize],
    pub all_gather: &'a mut AllGather<'g>,
}

#[derive(Serialize, Deserialize)]
struct Introduction {
    member: Member,
    granularity: usize,
    checked: bool,
    inspected: bool,
    stream_waits: bool,
}

impl TeamBuilder<'_, '_> {
    pub fn form(mut self, device: Result<Device>, options: &TeamOptions, mut parent: Parent) -> Result<Team> {
        let prepared = device.and_then(|device| self.prepare(&device, options, &mut parent));
        let (service, introduction) = match prepared {
            Ok((service, introduction)) => (Ok(service), Ok(introduction)),
            Err(error) => (Err(error.clone()), Err(error)),
        };
        let all = self.gather(introduction)?;
        let service = service?;
        let roster =
            Roster { members: all.iter().map(|rank| rank.member.clone()).collect(), rank: self.rank };
        let (control, mesh) = self.connect(service.device(), &roster)?;
        control.adopt();
        let may_spin = !roster.has_time_slices() && !all.iter().any(|rank| rank.stream_waits);
        let everyone = Vec::from_iter(0..self.size);
        let names = parent.names.take().unwrap_or_else(|| everyone.clone());
        let health = Health::new(control, self.rank, names, options.timeout);
        if let Some(group) = &parent.group {
            let mut group = group.lock();
            group.ranks.retain(|rank| rank.strong_count() > 0);
            group.ranks.push(Arc::downgrade(&health));
            group.failure.clone().map(|failure| health.fail(failure));
        }
        let hosts = HostCollectives::new(health.clone(), Arc::new(roster), Arc::new(mesh));
        let granularity = all.iter().map(|rank| rank.granularity).fold(PAGE, least_common_multiple);
        let (factory, membership) = initialise(&hosts, service, granularity, options, may_spin)?;
        let device = factory.service.device();
        let allocator = Allocator::new(health.control.clone(), device.ordinal());
        if factory.interconnect.transport == NodeTransport::Peer {
            device.add_heap(Arc::downgrade(&allocator) as _);
            membership.watchdog.follow_evictions_of(Arc::downgrade(&allocator) as _);
        }
        let inspected = all.iter().any(|rank| rank.inspected);
        Ok(Team(
            Arc::new(Rank {
                hosts,
                heap: Heap { factory, saved: Mutex::default(), allocator, membership, inspected },
                error_state: health,
                barriers: Serial::new(),
                survivor_calls: Default::default(),
                options: options.clone(),
                parent,
                may_spin,
                checked: inspected || all.iter().any(|rank| rank.checked),
                everyone,
            }),
            None,
        ))
    }

    fn prepare(
        &self,
        device: &Device,
        options: &TeamOptions,
        parent: &mut Parent,
    ) -> Result<(Arc<Stream>, Introduction)> {
        let platform = device.platform();
        if self.size > 1 && parent.queue.is_none() {
            parent.queue = Some(Reservation::rank_queue(device, parent.thread)?);
        }
        let introduction = Introduction {
            member: Member::here(device, options.machine_name()?)?,
            granularity: platform.backend().segment_granularity(device.ordinal())?,
            checked: options.checked,
            inspected: platform.inspector().is_some(),
            stream_waits: options.stream_waits,
        };
        Preload::run_all(device);
        device.expect_ranks()?;
        Ok((service_stream(device)?, introduction))
    }

    fn connect(&mut self, device: &Device, roster: &Roster) -> Result<(Arc<Control>, Mesh)> {
        let size = self.size;
        let shared = registry::shared::<Mutex<Option<Arc<Control>>>>(device.platform(), roster.id());
        let once_in_this_process = |make: &dyn Fn() -> Result<Control>| match &mut *shared.lock() {
            Some(control) => Ok(control.clone()),
            none => Ok(none.insert(Arc::new(make()?)).clone()),
        };
        if roster.is_one_process() {
            let control = once_in_this_process(&|| Control::in_process(device, size));
            return Ok((self.agree(control)?, Mesh::connect(roster)?));
        }

        let listener = self.agree(Listener::bind(roster.members[self.rank].nonce).and_then(|listener| {
            listener.ok_or_else(|| Error::new(ErrorKind::System, "the name of this rank's socket is taken"))
        }))?;
        let mut mesh = self.agree(Mesh::connect(roster))?;
        let created = mesh.accept(roster, &listener).and_then(|()| {
            let create =
                || Control::create(device, size, roster.process_count(), |file| mesh.broadcast(file));
            (self.rank == 0).then(|| once_in_this_process(&create)).transpose()
        });
        self.agree(created)?;
        let file = (!roster.shares_process(0)).then(|| mesh.take(0)).transpose();
        let control = file.and_then(|file| {
            once_in_this_process(&|| match &file {
                Some(file) => Control::open(device, size, file),
                None => Err(Error::new(ErrorKind::PeerLost, "rank 0 left while the team was forming")),
            })
        });
        Ok((self.agree(control)?, mesh))
    }

    fn agree<T>(&mut self, outcome: Result<T>) -> Result<T> {
        self.gather(outcome.as_ref().map(|_| ()).map_err(Error::clone))?;
        outcome
    }

    pub fn gather<T: Serialize + DeserializeOwned>(&mut self, outcome: Result<T>) -> Result<Vec<T>> {
        gather_values(self.all_gather, self.rank, self.size, outcome)
            .map_err(|error| renumber(error, self.names))
    }
}
