//! Putting a heap segment's copies behind one hardware multicast address.

use std::sync::Arc;

use symgpu_hal::internal::PlatformInternals;
use symgpu_hal::raw::{Address, RawMulticast, Release, Sharing};
use symgpu_hal::{Error, Platform, Result};

use crate::control::agreement::{Call, IpcHandle};
use crate::heap::collective::Arena;
use crate::heap::mapping::{Attachment, Backing};
use crate::heap::segment::Segment;
use crate::multicast::keep_alive::KeptForPeers;
use crate::options::NodeTransport;
use crate::team::handle::Team;

/// The part of a team's heap that has hardware multicast.
pub(crate) struct Hardware<'a> {
    team: &'a Team,
    sharing: Sharing,
    granularity: usize,
}

/// This process's handle of a group.
struct Group {
    platform: Platform,
    raw: RawMulticast,
}

/// One rank's part in a group. It undoes as much as has been done.
pub(crate) struct Binding {
    group: Arc<Group>,
    backing: Arc<Backing>,
    bytes: usize,
    address: Option<Address>,
}

impl<'a> Hardware<'a> {
    /// Gives all ranks the arena, or the same reason why there is none.
    pub fn probe(team: &'a Team, call: &Call<'_>, recommended: bool) -> Result<Self> {
        let sharing = if team.is_one_process() { Sharing::Process } else { Sharing::Machine };
        let device = team.device();
        let granularity = if !device.info().multicast {
            Err(Error::unsupported(format!("{} has no hardware multicast", device.info().name)))
        } else if team.transport() == NodeTransport::Host {
            Err(in_host_memory())
        } else if team.size() < 2 || team.most_ranks_on_a_card() > 1 {
            Err(Error::unsupported("hardware multicast needs two or more ranks, each on a device of its own"))
        } else if recommended {
            team.platform().backend().recommended_multicast_granularity(
                device.ordinal(),
                team.size(),
                sharing,
            )
        } else {
            team.platform().backend().multicast_granularity(device.ordinal(), team.size(), sharing)
        };
        // Granularities are powers of two, so the largest suits all.
        let granularity = call.gather(granularity)?.into_iter().max().unwrap_or(1);
        Ok(Self { team, sharing, granularity })
    }

    fn join(&self, handle: Option<IpcHandle<Group>>) -> Result<Arc<Group>> {
        let (platform, device) = (self.team.platform(), self.team.device().ordinal());
        let group = match handle.ok_or_else(|| Error::unsupported("rank 0 made no multicast group"))? {
            IpcHandle::Local(group) => group,
            IpcHandle::Remote(exported) => {
                // SAFETY: rank 0 exported it, and the ranks have agreed on the backend.
                Group::new(platform, unsafe { platform.backend().import_multicast(device, &exported) }?)
            }
        };
        // SAFETY: `group` keeps the handle.
        unsafe { platform.backend().add_multicast_device(group.raw, device) }?;
        Ok(group)
    }
}

impl Arena for Hardware<'_> {
    fn granularity(&self) -> usize {
        self.granularity
    }

    fn attach(&self, call: &Call<'_>, segment: &Segment) -> Result<Attachment> {
        let (team, bytes) = (self.team, segment.bytes());
        let backend = team.platform().backend();
        let create = || {
            let raw = backend.create_multicast(team.device().ordinal(), team.size(), bytes, self.sharing)?;
            Ok(Group::new(team.platform(), raw))
        };
        // SAFETY: the group is live, and it is exported only where it was made for that.
        let export = |group: &Group| unsafe { backend.export_multicast(group.raw) };
        let handles = call.share((team.rank() == 0).then(create).transpose(), export)?;
        // Binding and mapping block until every device is added, so nobody goes on unless all have been.
        let group = call.agree(self.join(handles.into_iter().next().flatten()))?;
        let backing = segment.backing().ok_or_else(in_host_memory);
        let binding = call.agree(backing.and_then(|backing| Binding::new(group, backing, bytes)))?;
        let multicast = binding.address.unwrap_or(0);
        Ok(Attachment { multicast, _binding: Box::new(KeptForPeers::new(team, binding)) })
    }
}

fn in_host_memory() -> Error {
    Error::unsupported("hardware multicast needs peer access, and this team's heap is in host memory")
}

impl Group {
    fn new(platform: &Platform, raw: RawMulticast) -> Arc<Self> {
        Arc::new(Self { platform: platform.clone(), raw })
    }
}

impl Binding {
    fn new(group: Arc<Group>, backing: Arc<Backing>, bytes: usize) -> Result<Self> {
        let (platform, raw, segment) = (group.platform.clone(), group.raw, backing.raw);
        // SAFETY: both are live and have this size, and every device has been added.
        unsafe { platform.backend().bind_multicast(raw, segment, bytes) }?;
        let mut binding = Self { group, backing, bytes, address: None };
        // SAFETY: as above.
        binding.address = Some(unsafe { platform.backend().map_multicast(raw, bytes, segment.device) }?);
        Ok(binding)
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        let Self { bytes, address, .. } = *self;
        let (group, backing) = (self.group.clone(), self.backing.clone());
        // SAFETY: the calls repeat those that succeeded, and work that uses the group keeps the segment.
        self.group.platform.release(Release::Multicast, backing.raw.device, move |backend| unsafe {
            let segment = backing.raw;
            let unmapped =
                address.map_or(Ok(()), |at| backend.unmap_multicast(group.raw, bytes, segment.device, at));
            unmapped.and(backend.unbind_multicast(group.raw, segment, bytes))
        });
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: each binding kept this until it was undone.
        self.platform.release(Release::Multicast, raw.device, move |backend| unsafe {
            backend.release_multicast(raw)
        });
    }
}
