//! Forming a team, from nothing but an all-gather of bytes.
//!
//! The ranks introduce themselves, connect their processes and map the control block. From then on they meet on
//! its board. Every step ends in an agreement, and no step waits for a peer outside the all-gather.

use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::agreement::{Board, blame, decode, encode, require_equal};
use super::card::{Reservation, service_stream};
use super::control::Control;
use super::handle::{Presence, Rank, Team};
use super::health::Health;
use super::member::Roster;
use super::mesh::Mesh;
use super::preload::Preload;
use super::segment::{PAGE, Workshop, least_common_multiple};
use super::socket::Listener;
use super::watchdog::Watchdog;
use super::{Member, TeamId, TeamOptions, registry};
use crate::lifetime::{Held, Serial, Usage};
use crate::{Device, Error, ErrorKind, Result, Stream};

/// Changes with the messages, the control block and the device header's layouts.
pub(super) const PROTOCOL: u32 = 1;
pub(super) const MAGIC: [u8; 4] = *b"symg";
const MAX_MESSAGE: usize = 8 << 10;

// As in team.cuh.
const GRID_WORDS: usize = 32;
const BARRIER_SLOTS: usize = 256;

/// Gathers equally many bytes from each rank, and returns them joined in rank order.
pub(super) type AllGather<'a> = dyn FnMut(&[u8]) -> Result<Vec<u8>> + 'a;

/// The teams that have come out of one call of `Team::threads`.
pub(super) type Family = Arc<Mutex<Relatives>>;

#[derive(Default)]
pub(super) struct Relatives {
    pub ranks: Vec<Weak<Health>>,
    /// What fails them all, those still to come too.
    pub failure: Option<Error>,
}

/// What a team passes on to those that are split off it.
#[derive(Clone)]
pub(super) struct Lineage {
    pub thread: ThreadId,
    pub family: Option<Family>,
    pub queue: Option<Arc<Reservation>>,
    /// The team that the others came from, and each rank's number in it.
    pub origin: Option<(TeamId, Vec<usize>)>,
    /// For one machine's part of a larger team: each rank's number in that.
    pub names: Option<Vec<usize>>,
}

impl Lineage {
    /// For a team that the calling thread joins.
    pub fn new() -> Self {
        Self { thread: std::thread::current().id(), family: None, queue: None, origin: None, names: None }
    }
}

/// One rank's part in forming a team.
pub(super) struct Founder<'a> {
    pub rank: usize,
    pub size: usize,
    pub all_gather: &'a mut AllGather<'a>,
}

/// The first thing that any version sends, so that versions can tell each other apart.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    protocol: u32,
    rank: u32,
    size: u32,
    /// Of the message that follows.
    length: u32,
}

#[derive(Serialize, Deserialize)]
struct Introduction {
    member: Member,

    granularity: usize,
    checked: bool,
    inspected: bool,
    stream_waits: bool,
}

impl Founder<'_> {
    pub fn form(
        mut self,
        device: Result<Device>,
        options: &TeamOptions,
        mut lineage: Lineage,
    ) -> Result<Team> {
        let prepared = device.and_then(|device| self.prepare(&device, options, &mut lineage));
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
        let names = lineage.names.take().unwrap_or_else(|| everyone.clone());
        let health = Health::new(control, self.rank, names, options.timeout);
        if let Some(family) = &lineage.family {
            let mut family = family.lock();
            family.ranks.retain(|rank| rank.strong_count() > 0);
            family.ranks.push(Arc::downgrade(&health));
            family.failure.clone().map(|failure| health.fail(failure));
        }
        let board = Board::new(health.clone(), Arc::new(roster), Arc::new(mesh));
        let granularity = all.iter().map(|rank| rank.granularity).fold(PAGE, least_common_multiple);
        let workshop = Workshop { service, health: health.clone(), granularity };
        let presence = furnish(&board, &workshop, may_spin)?;
        let inspected = all.iter().any(|rank| rank.inspected);
        Ok(Team(
            Arc::new(Rank {
                board,
                workshop,
                heap: Arc::default(),
                presence,
                fate: health,
                barriers: Serial::new(),
                regroupings: Default::default(),
                options: options.clone(),
                lineage,
                may_spin,
                checked: inspected || all.iter().any(|rank| rank.checked),
                inspected,
                everyone,
            }),
            None,
        ))
    }

    fn prepare(
        &self,
        device: &Device,
        options: &TeamOptions,
        lineage: &mut Lineage,
    ) -> Result<(Arc<Stream>, Introduction)> {
        let platform = device.platform();
        if self.size > 1 && lineage.queue.is_none() {
            lineage.queue = Some(Reservation::rank_queue(device, lineage.thread)?);
        }
        let introduction = Introduction {
            member: Member::here(device, options.machine_name())?,

            granularity: platform.backend().segment_granularity(device.ordinal())?,
            checked: options.checked,
            inspected: platform.inspector().is_some(),
            stream_waits: options.stream_waits,
        };
        Preload::run_all(device);
        device.expect_ranks();
        Ok((service_stream(device)?, introduction))
    }

    fn connect(&mut self, device: &Device, roster: &Roster) -> Result<(Arc<Control>, Mesh)> {
        let size = self.size;
        let shared = registry::shared::<Mutex<Option<Arc<Control>>>>(device.platform(), roster.id());
        let once_in_this_process = |make: &dyn Fn() -> Result<Control>| match &mut *shared.lock() {
            Some(control) => Ok(control.clone()),
            none => Ok(none.insert(Arc::new(make()?)).clone()),
        };
        let reachable = require_peer_access(device, roster);
        if roster.is_one_process() {
            let control =
                reachable.and_then(|()| once_in_this_process(&|| Control::in_process(device, size)));
            return Ok((self.agree(control)?, Mesh::dial(roster)?));
        }

        let listener = self.agree(reachable.and_then(|()| {
            Listener::bind(roster.members[self.rank].nonce)?
                .ok_or_else(|| Error::new(ErrorKind::System, "the name of this rank's socket is taken"))
        }))?;
        let mut mesh = self.agree(Mesh::dial(roster))?;
        let created = mesh.answer(roster, &listener).and_then(|()| {
            let file = (self.rank == 0).then(|| Control::create_file(size)).transpose()?;
            let Some(file) = file else { return Ok(None) };
            mesh.broadcast(file.as_fd())?;
            once_in_this_process(&|| Control::in_file(device, size, &file)).map(Some)
        });
        self.agree(created)?;
        let file = (!roster.shares_process(0)).then(|| mesh.take(0)).transpose();
        let control = file.and_then(|file| {
            once_in_this_process(&|| match &file {
                Some(file) => Control::in_file(device, size, file),
                None => Err(Error::new(ErrorKind::PeerLost, "rank 0 left while the team was forming")),
            })
        });
        Ok((self.agree(control)?, mesh))
    }

    fn agree<T>(&mut self, outcome: Result<T>) -> Result<T> {
        self.gather(outcome.as_ref().map(|_| ()).map_err(Error::clone))?;
        outcome
    }

    /// Every rank's value, or the lowest rank's error.
    pub fn gather<T: Serialize + DeserializeOwned>(&mut self, outcome: Result<T>) -> Result<Vec<T>> {
        let outcome = outcome.map_err(|error| match error.cause().floor_char_boundary(MAX_MESSAGE / 8) {
            end if end < error.cause().len() => Error::new(error.kind(), &error.cause()[..end]),
            _ => error,
        });
        let mut message = encode(&outcome)?;
        let [rank, size, length] =
            [self.rank, self.size, message.len()].map(|n| n.try_into().unwrap_or(u32::MAX));
        let header = Header { magic: MAGIC, protocol: PROTOCOL, rank, size, length };
        let headers = (self.all_gather)(bytemuck::bytes_of(&header))?;
        let headers: Vec<_> =
            headers.chunks_exact(size_of::<Header>()).map(bytemuck::pod_read_unaligned).collect();
        check_headers(&headers, self.size)?;

        let longest = headers.iter().map(|header| header.length as usize).max().unwrap_or(1);
        message.resize(longest, b' ');
        let messages = (self.all_gather)(&message)?;
        if messages.len() != longest * self.size {
            return Err(garbled());
        }
        let outcomes = messages.chunks(longest).enumerate().map(|(rank, message)| {
            decode::<Result<T>>((rank, message))?.map_err(|error| blame(rank, &error))
        });
        outcomes.collect()
    }
}

fn garbled() -> Error {
    Error::invalid("the all-gather returned other bytes than it was given; join every rank's, in rank order")
}

fn check_headers(headers: &[Header], size: usize) -> Result<()> {
    if headers.iter().any(|header| header.magic != MAGIC) {
        return Err(garbled());
    }
    let protocols = headers.iter().map(|header| header.protocol);
    require_equal("the protocol version", protocols, "run one version of symgpu on all ranks")?;
    require_equal("the team's size", headers.iter().map(|header| header.size), "pass the same on all ranks")?;
    if headers.len() != size {
        let count = headers.len();
        return Err(Error::invalid(format!(
            "the all-gather has {count} ranks and the team {size}; make them equal"
        )));
    }
    if let Some((position, header)) =
        headers.iter().enumerate().find(|&(at, header)| header.rank as usize != at)
    {
        let cause = format!(
            "the all-gather's rank {position} calls itself rank {}; give each rank once, in the all-gather's order",
            header.rank
        );
        return Err(Error::new(ErrorKind::Mismatch, cause).with_rank(position));
    }
    let sane = |header: &Header| (1..=MAX_MESSAGE).contains(&(header.length as usize));
    if headers.iter().all(sane) { Ok(()) } else { Err(garbled()) }
}

/// A device that this process cannot see is left for the mapping to try.
fn require_peer_access(device: &Device, roster: &Roster) -> Result<()> {
    if roster.members.iter().all(|member| member.device == device.info().uuid) {
        return Ok(());
    }
    let backend = device.platform().backend();
    for ordinal in (0..backend.device_count()).filter(|&ordinal| ordinal != device.ordinal()) {
        let uuid = backend.device_info(ordinal)?.uuid;
        if let Some(peer) = roster.members.iter().position(|member| member.device == uuid)
            && !backend.can_access_peer(device.ordinal(), ordinal)?
        {
            return Err(Error::unsupported(format!(
                "device {} has no peer access to device {ordinal}, where rank {peer} is; place the ranks on devices \
                 that can reach each other",
                device.ordinal()
            )));
        }
    }
    Ok(())
}

/// Starts the watchdog, and makes the zeroed state that kernels meet in.
fn furnish(board: &Board, workshop: &Workshop, may_spin: bool) -> Result<Held<Presence>> {
    let health = &board.health;
    let platform = &health.control.platform;
    let furnished = board.begin("Team::join", None).and_then(|call| {
        let watchdog = call.agree(Watchdog::start(board, &workshop.service, may_spin))?;
        let bytes = 8 * (GRID_WORDS + BARRIER_SLOTS * health.control.size);
        let state = Arc::new(workshop.segment(&call, bytes, PAGE, PAGE)?);
        let address = state.local();
        platform.inspect(|inspector| {
            inspector.claim(address, bytes, None);
            inspector.label_memory(address, "the team's barriers");
        });
        let presence = Presence { health: health.clone(), state, retired: Mutex::default(), watchdog };
        let presence = Held::new(platform, presence);
        call.agree(workshop.zero(Usage::new().keep(&presence), address, bytes))?;
        Ok(presence)
    });
    furnished.inspect_err(|_| health.abandon())
}
