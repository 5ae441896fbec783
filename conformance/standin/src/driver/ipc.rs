//! HIP's fine-grained allocations, peer access to them, and their handles for other processes.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use symgpu_hal::raw::{Address, Exported, Heaps, RawSegment, Sharing};

use super::memory::{Origin, Range, range_of, take_range};
use super::status::*;
use super::virtual_memory::{GRANULARITY, Object, Physical};
use super::{Call, MOCK, OBJECTS};

/// `hipIpcMemHandle_t`. The importer opens the exporter's descriptor, so that one must still have the memory.
#[repr(C)]
pub(crate) struct IpcHandle {
    process: u32,
    descriptor: i32,
    /// In the exporter. It makes each handle unique.
    address: Address,
    granules: u32,
    length: u32,
    exported: [u8; 40],
}

type Export = (Weak<Physical>, OwnedFd);

/// The descriptors that handles name, each until its memory goes.
static EXPORTS: LazyLock<Mutex<HashMap<Address, Export>>> = LazyLock::new(Mutex::default);

pub(super) fn close_stale_exports() {
    EXPORTS.lock().retain(|_, (physical, _)| physical.strong_count() > 0);
}

/// Maps a segment for its device, and for the devices that have enabled access to that one.
fn place(segment: RawSegment, bytes: usize, origin: Origin) -> Reply<Address> {
    let physical = Some(Physical::new(Object::Segment(segment), bytes, Sharing::Machine));
    let mut range = Range { bytes, origin, owner: segment.device, access: Vec::new(), physical };
    let address = MOCK.reserve_addresses(bytes)?;
    let mut addresses = OBJECTS.addresses.lock();
    range.grant(address, segment.device)?;
    for &(device, _) in addresses.peers.iter().filter(|&&(_, peer)| peer == segment.device) {
        range.grant(address, device)?;
    }
    addresses.ranges.insert(address, range);
    Ok(address)
}

impl Call {
    pub fn allocate_fine_grained(self, bytes: usize) -> Reply<Address> {
        require(bytes > 0, INVALID_VALUE, "the size is 0")?;
        let bytes = bytes.checked_next_multiple_of(GRANULARITY).ok_or(OUT_OF_MEMORY)?;
        place(
            MOCK.create_segment(self.current_outside_capture()?, bytes, Sharing::Machine)?,
            bytes,
            Origin::FineGrained,
        )
    }

    pub fn enable_peer(self, peer: i32, flags: u32) -> Reply {
        let device = self.current()?;
        require(flags == 0, INVALID_VALUE, "the flags must be 0")?;
        require(self.is_peer(device as i32, peer)?, INVALID_DEVICE, "that device is no peer")?;
        let mut addresses = OBJECTS.addresses.lock();
        if !addresses.peers.insert((device, peer as usize)) {
            return Err(PEER_ALREADY_ENABLED.into());
        }
        let mut ranges = addresses.ranges.iter_mut();
        ranges.try_for_each(|(&address, range)| match range.origin {
            Origin::FineGrained | Origin::Opened if range.owner == peer as usize => {
                range.grant(address, device)
            }
            _ => Ok(()),
        })
    }

    pub fn ipc_handle(self, address: Address) -> Reply<IpcHandle> {
        let range = range_of(address, 1)?;
        let physical = range.physical.as_ref().filter(|_| range.origin == Origin::FineGrained);
        let Some((physical, Object::Segment(segment))) = physical.map(|physical| (physical, physical.object))
        else {
            return Err(misuse(INVALID_VALUE, "the memory is not a fine-grained allocation of this process"));
        };
        // SAFETY: the segment is live.
        let Exported { bytes, descriptor } = unsafe { MOCK.export_segment(segment) }?;
        let entry = (Arc::downgrade(physical), descriptor.ok_or(UNKNOWN)?);
        let descriptor = EXPORTS.lock().entry(address).or_insert(entry).1.as_raw_fd();
        let mut exported = [0; 40];
        exported[..bytes.len()].copy_from_slice(&bytes);
        let (granules, length) = ((range.bytes / GRANULARITY) as u32, bytes.len() as u32);
        Ok(IpcHandle { process: std::process::id(), descriptor, address, granules, length, exported })
    }

    pub fn open_ipc(self, handle: &IpcHandle, flags: u32) -> Reply<Address> {
        require(flags == 1, INVALID_VALUE, "the flags must be hipIpcMemLazyEnablePeerAccess")?;
        require(
            handle.process != std::process::id(),
            INVALID_CONTEXT,
            "a process cannot open its own handle",
        )?;
        let path = format!("/proc/{}/fd/{}", handle.process, handle.descriptor);
        let file = File::options().read(true).write(true).open(path).map_err(|_| INVALID_VALUE)?;
        let exported = Exported {
            bytes: handle.exported[..handle.length as usize].to_vec(),
            descriptor: Some(file.into()),
        };
        let bytes = handle.granules as usize * GRANULARITY;
        // SAFETY: the handle came from `ipc_handle`.
        place(unsafe { MOCK.import_segment(self.current()?, bytes, &exported) }?, bytes, Origin::Opened)
    }

    pub fn close_ipc(self, address: Address) -> Reply {
        take_range(address, &[Origin::Opened])?.revoke(address)
    }
}
