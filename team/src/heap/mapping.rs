//! The physical memory of one rank's copy of a segment, and its mappings in this process.

use std::any::Any;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use symgpu_hal::internal::Asleep;
use symgpu_hal::internal::{DeviceInternals, PlatformInternals};
use symgpu_hal::raw::{Address, Exported, RawSegment, Release, Sharing};
use symgpu_hal::{Device, Platform, Result};

use crate::control::agreement::IpcHandle;

/// What an [`Arena`](super::collective::Arena) adds to a segment.
pub(crate) struct Attachment {
    /// The hardware multicast address of the segment's start.
    pub multicast: Address,
    pub _binding: Box<dyn Any + Send + Sync>,
}

/// How long a new segment waits for memory that is on its way back, if the device has none. The default is not at all.
#[derive(Clone, Copy, Default)]
pub(crate) struct MemoryWait {
    pub timeout: Duration,
    /// With these bytes, less than a whole segment coming free may be enough for the caller.
    pub free_in_heap: usize,
}

/// The backend's handle of a segment. Frees run in no fixed order, so one that needs the handle keeps this.
pub(crate) struct Backing {
    platform: Platform,
    pub raw: RawSegment,
}

impl Backing {
    fn new(platform: &Platform, raw: RawSegment) -> Arc<Self> {
        Arc::new(Self { platform: platform.clone(), raw })
    }

    pub(super) fn create(
        device: &Device,
        bytes: usize,
        sharing: Sharing,
        wait: MemoryWait,
    ) -> Result<Arc<Self>> {
        let create = || device.platform().backend().create_segment(device.ordinal(), bytes, sharing);
        let needed = bytes.saturating_sub(wait.free_in_heap).max(1);
        Ok(Self::new(device.platform(), device.with_reclaim(bytes, needed, wait.timeout, create)?))
    }

    pub(super) fn export(&self) -> Result<Exported> {
        // SAFETY: the segment is live.
        unsafe { self.platform.backend().export_segment(self.raw) }
    }

    /// The memory of another rank, which has this size.
    pub(super) fn of_peer(handle: IpcHandle<Self>, device: &Device, bytes: usize) -> Result<Arc<Self>> {
        let exported = match handle {
            IpcHandle::Local(backing) => return Ok(backing),
            IpcHandle::Remote(exported) => exported,
        };
        // SAFETY: the ranks have agreed on the backend and on the size.
        let raw = unsafe { device.platform().backend().import_segment(device.ordinal(), bytes, &exported) }?;
        Ok(Self::new(device.platform(), raw))
    }

    /// A new handle of the memory behind a range, with the addresses of all of that memory.
    ///
    /// # Safety
    ///
    /// The range is live memory of `device`.
    pub(super) unsafe fn retain(
        device: &Device,
        address: Address,
        bytes: usize,
        sharing: Sharing,
    ) -> Result<(Arc<Self>, std::ops::Range<Address>)> {
        // SAFETY: the caller's promise.
        let (raw, range) =
            unsafe { device.platform().backend().retain_segment(device.ordinal(), address, bytes, sharing) }?;
        Ok((Self::new(device.platform(), raw), range))
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: each mapping and binding kept this until it was undone.
        self.platform
            .release(Release::Segment, raw.device, move |backend| unsafe { backend.release_segment(raw) });
    }
}

/// A range of addresses at which one device sees a copy.
pub(super) struct Mapping {
    platform: Platform,
    device: usize,
    pub address: Address,
    pub bytes: usize,
    /// `None` while the team is asleep.
    backing: Mutex<Option<Arc<Backing>>>,
    /// All mappings of one copy in this process share it.
    pub attachment: Arc<OnceLock<Attachment>>,
}

impl Mapping {
    pub fn new(
        backing: Arc<Backing>,
        bytes: usize,
        device: &Device,
        attachment: Arc<OnceLock<Attachment>>,
    ) -> Result<Arc<Self>> {
        let (platform, device) = (device.platform().clone(), device.ordinal());
        // SAFETY: `backing` keeps the segment, which has this size.
        let address = unsafe { platform.backend().map_segment(backing.raw, bytes, device) }?;
        Ok(Arc::new(Self {
            platform,
            device,
            address,
            bytes,
            backing: Mutex::new(Some(backing)),
            attachment,
        }))
    }

    pub fn of_peer(handle: IpcHandle<Self>, device: &Device, bytes: usize) -> Result<Arc<Self>> {
        match handle {
            IpcHandle::Local(mapping) if mapping.device == device.ordinal() => Ok(mapping),
            IpcHandle::Local(mapping) => {
                Self::new(mapping.backing()?, bytes, device, mapping.attachment.clone())
            }
            IpcHandle::Remote(exported) => Self::new(
                Backing::of_peer(IpcHandle::Remote(exported), device, bytes)?,
                bytes,
                device,
                Arc::default(),
            ),
        }
    }

    pub fn backing(&self) -> Result<Arc<Backing>> {
        self.backing.lock().clone().ok_or_else(Asleep::refusal)
    }

    /// Lets go of the memory and keeps the addresses. Ranks on one device share a mapping, and the first one does it.
    pub fn detach(&self) -> Result<()> {
        let Some(backing) = self.backing.lock().take() else { return Ok(()) };
        // SAFETY: the arguments are the mapping's, all ranks' work is done, and new work is refused.
        unsafe { self.platform.backend().detach_segment(backing.raw, self.bytes, self.device, self.address) }
    }

    /// Undoes [`detach`](Self::detach) with new memory, unless another rank has.
    pub fn attach(&self, backing: Arc<Backing>) -> Result<()> {
        let mut attached = self.backing.lock();
        if attached.is_none() {
            // SAFETY: the addresses were detached, and `backing` has their size.
            unsafe {
                self.platform.backend().attach_segment(backing.raw, self.bytes, self.device, self.address)
            }?;
            *attached = Some(backing);
        }
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Self { device, address, bytes, .. } = *self;
        let (backing, attachment) = (self.backing.get_mut().take(), self.attachment.clone());
        self.platform.release(Release::Segment, device, move |backend| {
            let _bound_until_unmapped = attachment;
            // SAFETY: work that uses a mapping keeps its `Segment`.
            unsafe {
                match backing {
                    Some(backing) => backend.unmap_segment(backing.raw, bytes, device, address),
                    None => backend.free_addresses(bytes, device, address),
                }
            }
        });
    }
}
