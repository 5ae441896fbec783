//! Allocations, and which device may touch which address.

use std::collections::{BTreeMap, HashSet};
use std::ptr::NonNull;
use std::sync::Arc;

use symgpu_hal::raw::{Address, Memory, Ordinal, RawPinned};

use super::status::*;
use super::virtual_memory::Physical;
use super::{Call, MOCK, OBJECTS};

/// The flags `PORTABLE` and `MAPPED`, which have these values in all four calls that pin.
const PORTABLE_AND_MAPPED: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    Device,
    Pinned,
    Registered,
    /// Virtual memory in a reservation.
    Mapped,
    FineGrained,
    /// Another process's fine-grained memory.
    Opened,
}

#[derive(Clone)]
pub(super) struct Range {
    pub bytes: usize,
    pub origin: Origin,
    pub owner: Ordinal,
    /// For a range with `physical`, the devices that it is mapped for.
    pub access: Vec<Ordinal>,
    pub physical: Option<Arc<Physical>>,
}

#[derive(Default)]
pub(super) struct Addresses {
    pub ranges: BTreeMap<Address, Range>,
    pub reservations: BTreeMap<Address, usize>,
    /// Pairs of device and peer with access enabled.
    pub peers: HashSet<(Ordinal, Ordinal)>,
}

impl Addresses {
    pub fn overlaps(&self, address: Address, bytes: usize) -> bool {
        let last = self.ranges.range(..address + bytes as u64).next_back();
        last.is_some_and(|(start, range)| start + range.bytes as u64 > address)
    }
}

impl Range {
    pub fn is_host(&self) -> bool {
        matches!(self.origin, Origin::Pinned | Origin::Registered)
    }

    /// Whether a copy on a stream of `device` works. Drivers route one to any device's plain memory.
    pub fn allows_copy(&self, device: Ordinal) -> bool {
        self.origin != Origin::Mapped || self.access.contains(&device)
    }

    pub fn allows_access(&self, device: Ordinal) -> bool {
        self.is_host()
            || self.access.contains(&device)
            || self.origin == Origin::Device && self.owner == device
    }
}

/// The one allocation or mapping that holds all of these bytes.
pub(super) fn range_of(address: Address, bytes: usize) -> Reply<Range> {
    let addresses = OBJECTS.addresses.lock();
    match addresses.ranges.range(..=address).next_back() {
        Some((start, range)) if (address - start) as usize + bytes <= range.bytes => Ok(range.clone()),
        _ => Err(misuse(INVALID_VALUE, format!("no allocation holds {bytes} bytes at {address:#x}"))),
    }
}

/// Removes the range that starts at `address`, which one of `origins` made.
pub(super) fn take_range(address: Address, origins: &[Origin]) -> Reply<Range> {
    let mut addresses = OBJECTS.addresses.lock();
    let fits = addresses.ranges.get(&address).is_some_and(|range| origins.contains(&range.origin));
    let taken = fits.then(|| addresses.ranges.remove(&address)).flatten();
    taken.ok_or_else(|| misuse(INVALID_VALUE, "the address did not come from the matching call"))
}

fn add_range(address: Address, bytes: usize, origin: Origin, owner: Ordinal) -> Address {
    let range = Range { bytes, origin, owner, access: Vec::new(), physical: None };
    OBJECTS.addresses.lock().ranges.insert(address, range);
    address
}

fn pinned_at(address: Address) -> Reply<RawPinned> {
    let host =
        NonNull::new(address as *mut u8).ok_or_else(|| misuse(INVALID_VALUE, "the pointer is null"))?;
    Ok(RawPinned { host, address })
}

impl Call {
    pub fn allocate(self, bytes: usize) -> Reply<Address> {
        let device = self.current_outside_capture()?;
        require(bytes > 0, INVALID_VALUE, "the size is 0")?;
        let address = add_range(MOCK.allocate(device, bytes)?, bytes, Origin::Device, device);
        OBJECTS.addresses.lock().grant_to_peers(address, device).map(|()| address)
    }

    pub fn free(self, address: Address) -> Reply {
        self.current_outside_capture()?;
        let range = take_range(address, &[Origin::Device, Origin::FineGrained])?;
        match range.origin {
            // SAFETY: the range was live.
            Origin::Device => Ok(unsafe { MOCK.free(range.owner, address) }?),
            _ => range.revoke(address),
        }
    }

    pub fn is_plain_allocation(self, address: Address) -> Reply<bool> {
        Ok(range_of(address, 1)?.origin == Origin::Device)
    }

    pub fn memory_figures(self) -> Reply<(usize, usize)> {
        let device = self.current()?;
        Ok((MOCK.free_memory(device)? as usize, self.info(device as i32)?.total_memory as usize))
    }

    /// The mock's pinned memory reaches every device, so only flags that ask for that are modelled.
    fn current_for_pinning(self, bytes: usize, flags: u32) -> Reply<Ordinal> {
        require(bytes > 0, INVALID_VALUE, "the size is 0")?;
        let reaches_all = flags & PORTABLE_AND_MAPPED == PORTABLE_AND_MAPPED;
        require(reaches_all, NOT_SUPPORTED, "the memory would not be mapped for every device")?;
        self.current_outside_capture()
    }

    pub fn allocate_pinned(self, bytes: usize, flags: u32) -> Reply<Address> {
        let device = self.current_for_pinning(bytes, flags)?;
        Ok(add_range(MOCK.allocate_pinned(device, bytes)?.address, bytes, Origin::Pinned, device))
    }

    pub fn free_pinned(self, host: Address) -> Reply {
        self.current_outside_capture()?;
        // SAFETY: the range was live.
        Ok(unsafe { MOCK.free_pinned(take_range(host, &[Origin::Pinned])?.owner, pinned_at(host)?) }?)
    }

    pub unsafe fn register(self, host: Address, bytes: usize, flags: u32) -> Reply {
        let device = self.current_for_pinning(bytes, flags)?;
        require(!OBJECTS.addresses.lock().overlaps(host, bytes), ALREADY_REGISTERED, "it is pinned already")?;
        // SAFETY: the caller keeps the pages mapped.
        let pinned = unsafe { MOCK.pin(device, pinned_at(host)?.host, bytes) }?;
        add_range(pinned.address, bytes, Origin::Registered, device);
        Ok(())
    }

    pub fn unregister(self, host: Address) -> Reply {
        self.current_outside_capture()?;
        // SAFETY: the range was live.
        Ok(unsafe { MOCK.unpin(take_range(host, &[Origin::Registered])?.owner, pinned_at(host)?) }?)
    }

    /// Pinned memory has one address on both sides.
    pub fn other_side(self, address: Address, flags: u32) -> Reply<Address> {
        self.current()?;
        require(flags == 0, INVALID_VALUE, "the flags must be 0")?;
        require(range_of(address, 1)?.is_host(), INVALID_VALUE, "the memory is not pinned")?;
        Ok(address)
    }
}
