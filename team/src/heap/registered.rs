//! Memory that a rank already has, mapped into its peers, as with NCCL's windows.
//!
//! A registration is a [`Segment`] that holds one block. The block is retired as any other, and only then does its
//! memory go back to its owner: until every rank has let go, a peer's late put could land in whatever came next.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use symgpu_hal::internal::{Allocation, AllocationInternals, PlatformInternals, ViewInternals, log_failure};
use symgpu_hal::raw::{ALIGNMENT, Address, Role, Sharing, Wait};
use symgpu_hal::{Error, Result, View};

use crate::bootstrap::mesh::Mesh;
use crate::control::agreement::Call;
use crate::control::block::PeerState;
use crate::control::health::Health;
use crate::heap::mapping::{Backing, Mapping};
use crate::heap::segment::{Copies, Segment, SegmentFactory, explain};
use crate::options::NodeTransport;

/// One rank's part of a registration.
pub(crate) struct Registration {
    /// The bytes of each rank's buffer.
    pub sizes: Vec<usize>,
    /// Set once every rank has dropped the buffer and finished its work on it.
    is_retired: AtomicBool,
    _mappings: Vec<Arc<Mapping>>,
    owner: Option<Arc<Allocation>>,
    health: Arc<Health>,
    mesh: Arc<Mesh>,
}

/// Where a rank's buffer lies.
#[derive(Serialize, Deserialize)]
struct Extent {
    address: Address,
    bytes: usize,
    /// Its offset in the physical allocation that holds it, and the size of that.
    offset: u64,
    physical_bytes: usize,
}

impl SegmentFactory {
    /// Maps each rank's `view` into the others. A rank that has none passes why.
    pub fn register(&self, call: &Call<'_>, view: Result<View<'_, u8>>) -> Result<Segment> {
        let (device, roster) = (self.service.device(), call.roster());
        // A rank of this process on this GPU uses the same addresses, so it needs no mapping.
        let is_near =
            |rank: usize| roster.shares_process(rank) && roster.members[rank].device == device.info().uuid;
        let exposed =
            view.clone().and_then(|view| self.expose(call, view, (0..roster.members.len()).all(is_near)));
        let (extent, backing) =
            exposed.map_or_else(|error| (Err(error), None), |(extent, backing)| (Ok(extent), backing));
        let extents = call.gather(extent)?;
        let handles = call.share(Ok(backing), Backing::export)?;

        let mut mappings = Vec::new();
        let start = |(peer, (handle, extent)): (usize, (_, &Extent))| {
            let backing = match handle {
                _ if is_near(peer) => return Ok(extent.address),
                None => return Ok(0),
                Some(handle) => Backing::of_peer(handle, device, extent.physical_bytes),
            };
            let mapping = backing
                .and_then(|backing| Mapping::new(backing, extent.physical_bytes, device, Arc::default()));
            let mapping =
                mapping.map_err(|error| explain(&format!("cannot map the buffer of rank {peer}"), &error))?;
            let start = mapping.address + extent.offset;
            mappings.push(mapping);
            Ok(start)
        };
        let starts: Result<Vec<_>> = handles.into_iter().zip(&extents).enumerate().map(start).collect();
        let starts: Vec<Vec<Address>> = call.gather(starts)?;
        let registration = Registration {
            sizes: extents.iter().map(|extent| extent.bytes).collect(),
            // No peer has the buffer until the call has succeeded.
            is_retired: AtomicBool::new(true),
            _mappings: mappings,
            owner: Some(view?.allocation().clone()),
            health: self.health.clone(),
            mesh: call.mesh().clone(),
        };
        let bytes = registration.sizes[roster.rank];
        self.assemble(call, Copies::Registered(registration), bytes, |viewer, owner| starts[viewer][owner])
    }

    /// Checks this rank's buffer, and gets the physical memory behind it unless all ranks reach it already.
    fn expose(
        &self,
        call: &Call<'_>,
        view: View<'_, u8>,
        is_reachable: bool,
    ) -> Result<(Extent, Option<Arc<Backing>>)> {
        let (device, address, bytes) = (self.service.device(), view.address(), view.len());
        if self.interconnect.transport == NodeTransport::Host {
            return Err(Error::unsupported(format!(
                "registered memory needs peer access, and the team has none ({}); use Team::alloc",
                self.interconnect.reason
            )));
        }
        if !view.allocation().is_lasting_memory_of(device) {
            return Err(Error::invalid(
                "only device memory of this rank's device can be registered, and none that is only lent",
            ));
        }
        if view.symmetric().is_ok() {
            return Err(Error::invalid(
                "the buffer is symmetric already; register the memory that a rank allocated alone",
            ));
        }
        // Kernels choose the width of their accesses by the address of their own copy.
        if !address.is_multiple_of(ALIGNMENT as u64) {
            return Err(Error::invalid(format!(
                "the range must start at a multiple of {ALIGNMENT} bytes; register the whole buffer"
            )));
        }
        if is_reachable || bytes == 0 {
            return Ok((Extent { address, bytes, offset: 0, physical_bytes: 0 }, None));
        }
        let sharing = if call.roster().is_one_process() { Sharing::Process } else { Sharing::Machine };
        // SAFETY: the view is live memory of this device.
        let (backing, range) = unsafe { Backing::retain(device, address, bytes, sharing) }?;
        let physical_bytes = (range.end - range.start) as usize;
        let extent = Extent { address, bytes, offset: address - range.start, physical_bytes };
        Ok((extent, Some(backing)))
    }
}

impl Drop for Registration {
    /// If the team is dropped before the buffer was retired, a thread keeps the memory until all peers have left.
    fn drop(&mut self) {
        let (health, mesh) = (self.health.clone(), self.mesh.clone());
        let all_have_left = move || {
            let is_present = |rank| rank != health.rank && health.control.peer_state(rank) < PeerState::Gone;
            // No watchdog is left to notice a death.
            while let Some(rank) = mesh.hung_up(is_present) {
                health.control.advance_peer_state(rank, PeerState::Gone);
            }
            !(0..health.control.size).any(is_present)
        };
        if *self.is_retired.get_mut() || self.health.process.is_parent() || all_have_left() {
            return;
        }
        // If the thread cannot start, the memory is leaked.
        let (owner, platform) = (ManuallyDrop::new(self.owner.take()), self.health.control.platform.clone());
        let keep = move || {
            let wait = Wait::idle(&"peers to leave a team with registered memory", Duration::from_millis(50));
            while !platform.host().wait(wait, &mut || all_have_left()) {}
            drop(ManuallyDrop::into_inner(owner));
        };
        log_failure(self.health.control.platform.host().spawn(Role::Service("registered"), Box::new(keep)));
    }
}

impl Registration {
    pub fn set_retired(&self, is_retired: bool) {
        self.is_retired.store(is_retired, Ordering::Release);
    }
}
