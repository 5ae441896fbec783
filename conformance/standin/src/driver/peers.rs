//! Links between devices, and enabling peer access over them.

use symgpu_hal::raw::{Address, Backend, Link, Ordinal};
use symgpu_mock::internal::VirtualAddresses;

use super::memory::{Addresses, Origin};
use super::status::*;
use super::{Call, MOCK, OBJECTS};

impl Addresses {
    /// Opens a new ordinary allocation to the devices that have enabled access to its owner.
    pub fn grant_to_peers(&self, allocation: Address, owner: Ordinal) -> Reply {
        let mut peers = self.peers.iter().filter(|&&(_, peer)| peer == owner);
        Ok(peers.try_for_each(|&(device, _)| MOCK.grant_allocation(allocation, device))?)
    }
}

impl Call {
    pub fn link(self, device: i32, peer: i32) -> Reply<Link> {
        Ok(MOCK.link(self.ordinal(device)?, self.ordinal(peer)?)?)
    }

    /// Both drivers say that a device is no peer of itself.
    pub fn is_peer(self, device: i32, peer: i32) -> Reply<bool> {
        Ok(device != peer && self.link(device, peer)?.peer_access)
    }

    /// It covers all of the peer's memory except virtual memory.
    pub fn enable_peer(self, peer: i32, flags: u32) -> Reply {
        let device = self.current()?;
        require(flags == 0, INVALID_VALUE, "the flags must be 0")?;
        if !self.is_peer(device as i32, peer)? {
            return Err(INVALID_DEVICE.into());
        }
        let mut addresses = OBJECTS.addresses.lock();
        if !addresses.peers.insert((device, peer as usize)) {
            return Err(PEER_ALREADY_ENABLED.into());
        }
        let mut ranges = addresses.ranges.iter_mut().filter(|(_, range)| range.owner == peer as usize);
        ranges.try_for_each(|(&address, range)| match range.origin {
            Origin::FineGrained | Origin::Opened => range.grant(address, device),
            Origin::Device => Ok(MOCK.grant_allocation(address, device)?),
            _ => Ok(()),
        })
    }

    pub fn disable_peer(self, peer: i32) -> Reply {
        let was_enabled = OBJECTS.addresses.lock().peers.remove(&(self.current()?, self.ordinal(peer)?));
        require(was_enabled, INVALID_VALUE, "peer access is not enabled")
    }
}
