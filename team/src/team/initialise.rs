//! The last step of forming a team: its watchdog, its transport, and the state that its kernels synchronise through.

use std::sync::Arc;

use parking_lot::Mutex;
use symgpu_hal::extend::{ErrorState, Held, Usage};
use symgpu_hal::internal::PlatformInternals;
use symgpu_hal::{Result, Stream};

use crate::control::agreement::{Call, HostCollectives};
use crate::failure::watchdog::Watchdog;
use crate::heap::interconnect::{Interconnect, test_peer_access};
use crate::heap::mapping::MemoryWait;
use crate::heap::membership::Membership;
use crate::heap::segment::{PAGE, Segment, SegmentFactory};
use crate::options::{NodeTransport, TeamOptions};
use crate::team::extend::TeamHandle;

// As in team.cuh and atomic_lock.cuh.
const GRID_WORDS: usize = 32;
const BARRIER_SLOTS: usize = 256;
const ATOMIC_LOCK_WORDS: usize = size_of::<TeamHandle>() / 8 + 64;

pub(crate) fn initialise(
    hosts: &HostCollectives,
    service: Arc<Stream>,
    granularity: usize,
    options: &TeamOptions,
    may_spin: bool,
) -> Result<(SegmentFactory, Held<Membership>)> {
    let health = &hosts.health;
    let initialised = hosts.begin("Team::join", None).and_then(|call| {
        let watchdog = call.agree(Watchdog::start(hosts, &service, may_spin))?;
        let interconnect = Interconnect::plan(&call, service.device(), options.wanted_transport(), |rank| {
            health.name(rank)
        })?;
        let mut factory =
            SegmentFactory { service, health: health.clone(), granularity, interconnect, atomic_lock: None };
        let state = create_state(&call, &mut factory).or_else(|error| {
            health.check()?;
            factory.interconnect = factory.interconnect.fallback(&error).ok_or(error)?;
            create_state(&call, &mut factory)
        })?;
        let Interconnect { transport, reason, native_atomics, .. } = &factory.interconnect;
        tracing::debug!(%transport, reason, native_atomics, "the team has formed");
        let membership = Membership {
            health: health.clone(),
            state,
            retired: Mutex::default(),
            dma_proxies: Arc::default(),
            watchdog,
        };
        Ok((factory, Held::new(&health.control.platform, membership)))
    });
    initialised.inspect_err(|_| health.abandon())
}

/// Makes the zeroed `Team::state` of the device header, which is the first memory that the ranks share.
fn create_state(call: &Call<'_>, factory: &mut SegmentFactory) -> Result<Arc<Segment>> {
    let (stream, size) = (factory.service.clone(), factory.health.control.size);
    if !factory.interconnect.native_atomics {
        let lock = factory.upload(&[0; ATOMIC_LOCK_WORDS]);
        factory.atomic_lock = Some(Arc::new(call.agree(lock)?.labelled("the team's atomic lock")));
    }
    // After the barriers come a ticket of the atomic lock and a word for the test, for each rank.
    let test_offset = 8 * (GRID_WORDS + BARRIER_SLOTS * size + size);
    let bytes = test_offset + 8 * size;
    let state = Arc::new(factory.segment(call, bytes, PAGE, PAGE, MemoryWait::default())?);
    stream.platform().inspect(|inspector| {
        inspector.claim(state.local(), bytes, None);
        inspector.label_memory(state.local(), "the team's barriers");
    });
    let kept = Held::new(stream.platform(), state.clone());
    let described = factory.atomic_lock.iter().try_for_each(|lock| {
        let team = TeamHandle::new(&factory.health, &state);
        // SAFETY: no kernel has the lock yet, and nothing else writes it.
        let mut start = unsafe { lock.slice(..size_of::<TeamHandle>() / 8)?.assume_mut() };
        stream.write(&mut start, bytemuck::cast_slice(&[team]))
    });
    call.agree(described.and_then(|()| factory.zero(Usage::new().keep(&kept), state.local(), bytes)))?;
    if factory.interconnect.transport == NodeTransport::Peer && !call.roster().is_one_device() {
        test_peer_access(call, factory, &state, test_offset)?;
    }
    Ok(state)
}
