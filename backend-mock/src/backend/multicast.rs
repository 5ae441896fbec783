//! Hardware multicast, with the order of set-up that a driver demands.

use symgpu_hal::raw::{Address, Exported, Multicast, Ordinal, RawMulticast, RawSegment, Sharing};
use symgpu_hal::{Error, Result};

use super::heaps::{export, import, require_granular};
use super::{MockBackend, unknown};
use crate::faults::Call;
use crate::machine::{Locked, State};
use crate::memory::{GRANULARITY, Group, Target, inode};

/// Begins the bytes of an export, and gives the version of their format.
const GROUP_TAG: [u8; 8] = *b"mockgrp1";
const MAX_DEVICES: usize = 1024;

impl State {
    fn group_id(&self, group: RawMulticast) -> Result<u64> {
        match self.objects.shareables.get(&group.id) {
            Some(Target::Group(id)) => Ok(*id),
            _ => Err(unknown("multicast group")),
        }
    }

    fn group(&self, group: RawMulticast, bytes: Option<usize>) -> Result<&Group> {
        let found = &self.world.memory.groups[&self.group_id(group)?];
        match bytes.filter(|bytes| *bytes != found.bytes) {
            Some(bytes) => {
                Err(Error::invalid(format!("the multicast group has {} bytes, not {bytes}", found.bytes)))
            }
            None => Ok(found),
        }
    }
}

impl Locked<'_> {
    fn require_multicast(&self, device: Ordinal, devices: usize) -> Result<()> {
        if !self.world.usable(device)?.info.multicast {
            return Err(Error::unsupported("this simulated machine has no hardware multicast"));
        }
        if !(1..=MAX_DEVICES).contains(&devices) {
            return Err(Error::invalid(format!(
                "a multicast group has 1 to {MAX_DEVICES} devices, not {devices}"
            )));
        }
        Ok(())
    }

    fn add_group(&mut self, group: Group) -> u64 {
        let id = self.world.memory.new_id();
        self.world.memory.groups.insert(id, group);
        id
    }
}

impl MockBackend {
    pub(crate) fn place_group(
        &self,
        group: RawMulticast,
        bytes: usize,
        device: Ordinal,
        at: Option<Address>,
    ) -> Result<Address> {
        let mut locked = self.machine.call(Call::MapMulticast)?;
        locked.group(group, Some(bytes))?.row_of(device)?;
        let id = locked.group_id(group)?;
        locked.map_shareable(Target::Group(id), bytes, device, at)
    }
}

// SAFETY: an access to a group's address goes to the same offset of each bound segment, of the same size.
unsafe impl Multicast for MockBackend {
    fn multicast_granularity(&self, device: Ordinal, devices: usize, _: Sharing) -> Result<usize> {
        self.machine.lock().require_multicast(device, devices).map(|()| GRANULARITY)
    }

    fn create_multicast(
        &self,
        device: Ordinal,
        devices: usize,
        bytes: usize,
        sharing: Sharing,
    ) -> Result<RawMulticast> {
        let mut locked = self.machine.call(Call::CreateMulticast)?;
        locked.require_multicast(device, devices)?;
        require_granular(bytes)?;
        let id = locked.add_group(Group::new(devices, bytes, sharing != Sharing::Process)?);
        Ok(RawMulticast { device, id: locked.add_shareable(Target::Group(id)) })
    }

    unsafe fn export_multicast(&self, group: RawMulticast) -> Result<Exported> {
        let locked = self.machine.call(Call::ExportMulticast)?;
        let found = locked.group(group, None)?;
        export(GROUP_TAG, [found.devices(), found.bytes], found.file())
    }

    unsafe fn import_multicast(&self, device: Ordinal, exported: &Exported) -> Result<RawMulticast> {
        let mut locked = self.machine.call(Call::ImportMulticast)?;
        let ([devices, bytes], file) = import(GROUP_TAG, exported)?;
        locked.require_multicast(device, devices)?;
        let same =
            |(_, group): &(&u64, &Group)| group.file().is_some_and(|known| inode(known) == inode(&file));
        let id = match locked.world.memory.groups.iter().find(same) {
            Some((id, _)) => *id,
            None => locked.add_group(Group::open(file, devices, bytes)?),
        };
        Ok(RawMulticast { device, id: locked.add_shareable(Target::Group(id)) })
    }

    unsafe fn add_multicast_device(&self, group: RawMulticast, device: Ordinal) -> Result<()> {
        let locked = self.machine.call(Call::AddMulticastDevice)?;
        locked.require_multicast(device, 1)?;
        locked.group(group, None)?.add(device)
    }

    unsafe fn bind_multicast(&self, group: RawMulticast, segment: RawSegment, bytes: usize) -> Result<()> {
        let mut locked = self.machine.call(Call::BindMulticast)?;
        locked.group(group, Some(bytes))?;
        let (group, (member, _)) = (locked.group_id(group)?, locked.segment(segment, Some(bytes))?);
        let memory = &mut locked.world.memory;
        let (backing, group) = (&memory.backings[&member], memory.groups.get_mut(&group));
        group.map_or(Ok(()), |group| group.bind(backing.device, member, backing.pages.file()))?;
        locked.world.retain(Target::Backing(member));
        Ok(())
    }

    unsafe fn unbind_multicast(&self, group: RawMulticast, segment: RawSegment, bytes: usize) -> Result<()> {
        let mut locked = self.machine.lock();
        let (group, (member, _)) = (locked.group_id(group)?, locked.segment(segment, Some(bytes))?);
        locked.world.memory.groups.get_mut(&group).map_or(Ok(()), |group| group.unbind(member))?;
        locked.world.release(Target::Backing(member));
        Ok(())
    }

    unsafe fn map_multicast(&self, group: RawMulticast, bytes: usize, device: Ordinal) -> Result<Address> {
        self.place_group(group, bytes, device, None)
    }

    unsafe fn unmap_multicast(
        &self,
        group: RawMulticast,
        _: usize,
        device: Ordinal,
        address: Address,
    ) -> Result<()> {
        self.machine.lock().unmap_shareable(group.id, device, address)
    }

    unsafe fn release_multicast(&self, group: RawMulticast) -> Result<()> {
        self.machine.lock().release_shareable(group.id, "multicast group")
    }
}
