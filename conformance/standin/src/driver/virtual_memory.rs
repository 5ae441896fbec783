//! Physical allocations, reservations, mappings and access rights.

use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::Arc;

use parking_lot::Mutex;
use symgpu_hal::raw::{Address, Heaps, Multicast, Ordinal, RawMulticast, RawSegment, Sharing};
use symgpu_mock::internal::VirtualAddresses;

use super::memory::{Origin, Range, range_of, take_range};
use super::status::*;
use super::{Call, Handle, MOCK, OBJECTS, descriptor, multicast, setting};

pub(super) const GRANULARITY: usize = 2 << 20;
const POSIX_DESCRIPTOR: u32 = 1;

#[repr(C)]
pub(crate) struct Location {
    kind: u32,
    id: i32,
}

#[repr(C)]
pub(crate) struct AllocationProperties {
    kind: u32,
    handle_types: u32,
    location: Location,
    windows_metadata: usize,
    flags: [u8; 4],
}

#[repr(C)]
pub(crate) struct Access {
    location: Location,
    flags: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Object {
    Segment(RawSegment),
    Group(RawMulticast),
}

/// It lives until its handle, its mappings and its bindings are gone, in any order.
pub(super) struct Physical {
    pub object: Object,
    pub bytes: usize,
    pub sharing: Sharing,
    /// For a group, the segments that this process has bound.
    pub bound: Mutex<Vec<(RawSegment, Arc<Physical>)>>,
}

impl Physical {
    pub fn new(object: Object, bytes: usize, sharing: Sharing) -> Arc<Self> {
        Arc::new(Self { object, bytes, sharing, bound: Mutex::default() })
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the object any more. Only a lost device fails here.
        let _ = unsafe {
            match self.object {
                Object::Segment(segment) => MOCK.release_segment(segment),
                Object::Group(group) => {
                    for (segment, _) in self.bound.get_mut() {
                        let _ = MOCK.unbind_multicast(group, *segment, self.bytes);
                    }
                    MOCK.release_multicast(group)
                }
            }
        };
    }
}

impl Range {
    pub fn grant(&mut self, address: Address, device: Ordinal) -> Reply {
        if let Some(physical) = self.physical.as_ref().filter(|_| !self.access.contains(&device)) {
            match physical.object {
                Object::Segment(segment) => MOCK.map_segment_at(segment, self.bytes, device, address),
                Object::Group(group) => MOCK.map_multicast_at(group, self.bytes, device, address),
            }?;
            self.access.push(device);
        }
        Ok(())
    }

    pub fn revoke(self, address: Address) -> Reply {
        let Some(physical) = &self.physical else { return Ok(()) };
        // SAFETY: each call undoes one of `grant`.
        let unmap = |&device| unsafe {
            match physical.object {
                Object::Segment(segment) => MOCK.unmap_segment(segment, self.bytes, device, address),
                Object::Group(group) => MOCK.unmap_multicast(group, self.bytes, device, address),
            }
        };
        Ok(self.access.iter().try_for_each(unmap)?)
    }
}

pub(super) fn sharing_of(handle_types: u64) -> Reply<Sharing> {
    require(
        handle_types <= POSIX_DESCRIPTOR.into(),
        NOT_SUPPORTED,
        "the kind of handle is not a descriptor",
    )?;
    Ok(if handle_types == 0 { Sharing::Process } else { Sharing::Machine })
}

fn require_granular(bytes: usize) -> Reply {
    require(
        bytes > 0 && bytes.is_multiple_of(GRANULARITY),
        INVALID_VALUE,
        "the size is no multiple of the granularity",
    )
}

impl Call {
    fn located(self, location: &Location) -> Reply<Ordinal> {
        require(location.kind == 1, INVALID_VALUE, "the location is not a device")?;
        self.ordinal(location.id)
    }

    fn placement(self, properties: Option<&AllocationProperties>) -> Reply<(Ordinal, Sharing)> {
        let properties = properties.ok_or_else(|| misuse(INVALID_VALUE, "the properties are null"))?;
        require(properties.kind == 1, INVALID_VALUE, "the kind of allocation is unknown")?;
        let rest_is_zero = properties.windows_metadata == 0 && properties.flags == [0; 4];
        require(rest_is_zero, INVALID_VALUE, "the unused properties are not zero")?;
        Ok((self.located(&properties.location)?, sharing_of(properties.handle_types.into())?))
    }

    pub fn granularity(self, properties: Option<&AllocationProperties>, option: u32) -> Reply<usize> {
        require(option <= 1, INVALID_VALUE, "the option is unknown")?;
        self.placement(properties).map(|_| GRANULARITY)
    }

    pub fn create(
        self,
        bytes: usize,
        properties: Option<&AllocationProperties>,
        flags: u64,
    ) -> Reply<Handle> {
        let (device, sharing) = self.placement(properties)?;
        require(flags == 0, INVALID_VALUE, "the flags must be 0")?;
        require_granular(bytes)?;
        let segment = MOCK.create_segment(device, bytes, sharing)?;
        Ok(OBJECTS.physical.insert(Physical::new(Object::Segment(segment), bytes, sharing)))
    }

    /// Asking about memory that is not virtual is no misuse: it is the way to find out.
    pub fn retain_handle(self, address: Address) -> Reply<Handle> {
        let range = range_of(address, 1)?;
        let physical = range.physical.filter(|_| range.origin == Origin::Mapped).ok_or(INVALID_VALUE)?;
        Ok(OBJECTS.physical.insert(physical))
    }

    pub fn address_range(self, address: Address) -> Reply<(Address, usize)> {
        let bytes = range_of(address, 1)?.bytes;
        let start = OBJECTS.addresses.lock().ranges.range(..=address).next_back().map(|(&start, _)| start);
        Ok((start.unwrap_or(address), bytes))
    }

    pub fn release(self, handle: Handle) -> Reply {
        OBJECTS.physical.remove(handle).map(drop)
    }

    pub fn reserve(self, bytes: usize, alignment: usize, flags: u64) -> Reply<Address> {
        require(flags == 0, INVALID_VALUE, "the flags must be 0")?;
        require(
            alignment == 0 || alignment.is_power_of_two(),
            INVALID_VALUE,
            "the alignment is no power of two",
        )?;
        require_granular(bytes)?;
        let alignment = alignment.max(GRANULARITY);
        let address = MOCK.reserve_addresses(bytes + alignment)?.next_multiple_of(alignment as u64);
        OBJECTS.addresses.lock().reservations.insert(address, bytes);
        Ok(address)
    }

    pub fn unreserve(self, address: Address, bytes: usize) -> Reply {
        let mut addresses = OBJECTS.addresses.lock();
        require(
            addresses.reservations.get(&address) == Some(&bytes),
            INVALID_VALUE,
            "that was not reserved",
        )?;
        require(!addresses.overlaps(address, bytes), INVALID_VALUE, "the range is still mapped")?;
        addresses.reservations.remove(&address);
        Ok(())
    }

    /// No device can use a mapping until it is given access.
    pub fn map(self, address: Address, bytes: usize, offset: usize, handle: Handle, flags: u64) -> Reply {
        let physical = OBJECTS.physical.get(handle)?;
        require(offset == 0 && flags == 0, INVALID_VALUE, "the offset and the flags must be 0")?;
        require(bytes == physical.bytes, NOT_SUPPORTED, "the size is not the allocation's")?;
        let granularity = match physical.object {
            Object::Segment(_) => GRANULARITY,
            Object::Group(_) => multicast::GRANULARITY,
        };
        require(address.is_multiple_of(granularity as u64), INVALID_VALUE, "the address is misaligned")?;
        let owner = self.current()?;
        let mut addresses = OBJECTS.addresses.lock();
        let reservation = addresses.reservations.range(..=address).next_back();
        let is_reserved =
            reservation.is_some_and(|(start, length)| (address - start) as usize + bytes <= *length);
        require(is_reserved, INVALID_VALUE, "the range is not reserved")?;
        require(!addresses.overlaps(address, bytes), INVALID_VALUE, "the range is mapped already")?;
        let range =
            Range { bytes, origin: Origin::Mapped, owner, access: Vec::new(), physical: Some(physical) };
        addresses.ranges.insert(address, range);
        Ok(())
    }

    pub fn unmap(self, address: Address, bytes: usize) -> Reply {
        require(
            range_of(address, bytes)?.bytes == bytes,
            INVALID_VALUE,
            "only a whole mapping can be unmapped",
        )?;
        take_range(address, &[Origin::Mapped])?.revoke(address)
    }

    pub fn set_access(self, address: Address, bytes: usize, rights: &[Access]) -> Reply {
        let mut addresses = OBJECTS.addresses.lock();
        let range = addresses.ranges.get_mut(&address);
        let range = range.filter(|range| range.origin == Origin::Mapped && range.bytes == bytes);
        let range = range.ok_or_else(|| misuse(INVALID_VALUE, "the range is not a whole mapping"))?;
        rights.iter().try_for_each(|right| {
            require(right.flags == 3, NOT_SUPPORTED, "only read and write access is modelled")?;
            range.grant(address, self.located(&right.location)?)
        })
    }

    pub fn export(self, handle: Handle, kind: u32, flags: u64) -> Reply<i32> {
        let physical = OBJECTS.physical.get(handle)?;
        require(flags == 0, INVALID_VALUE, "the flags must be 0")?;
        let was_requested = kind == POSIX_DESCRIPTOR && physical.sharing == Sharing::Machine;
        require(was_requested, INVALID_VALUE, "this kind of handle was not requested at creation")?;
        // SAFETY: the object is live.
        let (is_group, exported) = unsafe {
            match physical.object {
                Object::Segment(segment) => (false, MOCK.export_segment(segment)?),
                Object::Group(group) => (true, MOCK.export_multicast(group)?),
            }
        };
        Ok(descriptor::pack(&descriptor::Export { is_group, bytes: physical.bytes, exported })?.into_raw_fd())
    }

    pub unsafe fn import(self, descriptor: usize, kind: u32) -> Reply<Handle> {
        require(kind == POSIX_DESCRIPTOR, NOT_SUPPORTED, "the kind of handle is not a descriptor")?;
        require(descriptor < 1 << 30, INVALID_VALUE, "the descriptor is not passed by value")?;
        if setting("ISOLATED") == Some(1) {
            return Err(INVALID_DEVICE.into());
        }
        // SAFETY: the caller's descriptor is open.
        let export = descriptor::receive(unsafe { BorrowedFd::borrow_raw(descriptor as i32) })?;
        let device = self.current()?;
        // SAFETY: the export came from `export`.
        let object = unsafe {
            match export.is_group {
                true => Object::Group(MOCK.import_multicast(device, &export.exported)?),
                false => Object::Segment(MOCK.import_segment(device, export.bytes, &export.exported)?),
            }
        };
        Ok(OBJECTS.physical.insert(Physical::new(object, export.bytes, Sharing::Machine)))
    }
}
