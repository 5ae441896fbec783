//! Multicast groups in the NVLink switch.

use symgpu_driver::written;
use symgpu_hal::raw::{Address, Exported, Heaps, Multicast, Ordinal, RawMulticast, RawSegment, Sharing};
use symgpu_hal::{Error, Result};

use crate::Cuda;
use crate::api::{MulticastProperties, handle_types};

// `CUmulticastGranularity_flags`.
const MINIMUM: u32 = 0;
const RECOMMENDED: u32 = 1;

impl Cuda {
    fn group_granularity(
        &self,
        device: Ordinal,
        devices: usize,
        sharing: Sharing,
        which: u32,
    ) -> Result<usize> {
        let _current = self.enter_relaxed(device)?;
        let of_segments = self.segment_granularity(device)?;
        let properties = self.group_properties(device, devices, of_segments, sharing)?;
        // SAFETY: the call only writes its result.
        let of_groups =
            written(|bytes| unsafe { self.api.cuMulticastGetGranularity(bytes, &properties, which) })?;
        // Both are powers of two.
        Ok(of_groups.max(of_segments))
    }

    fn group_properties(
        &self,
        device: Ordinal,
        devices: usize,
        bytes: usize,
        sharing: Sharing,
    ) -> Result<MulticastProperties> {
        if !self.claims_multicast(device) {
            return Err(Error::unsupported(format!(
                "device {device} has no hardware multicast, which needs an NVLink switch and CUDA 12.1"
            )));
        }
        let handle_types = handle_types(sharing).into();
        Ok(MulticastProperties { devices: devices as u32, bytes, handle_types, flags: 0 })
    }
}

// SAFETY: each segment is bound whole, at offset 0 of the group.
unsafe impl Multicast for Cuda {
    fn multicast_granularity(&self, device: Ordinal, devices: usize, sharing: Sharing) -> Result<usize> {
        self.group_granularity(device, devices, sharing, MINIMUM)
    }

    fn recommended_multicast_granularity(
        &self,
        device: Ordinal,
        devices: usize,
        sharing: Sharing,
    ) -> Result<usize> {
        self.group_granularity(device, devices, sharing, RECOMMENDED)
    }

    fn create_multicast(
        &self,
        device: Ordinal,
        devices: usize,
        bytes: usize,
        sharing: Sharing,
    ) -> Result<RawMulticast> {
        let _current = self.enter_relaxed(device)?;
        let properties = self.group_properties(device, devices, bytes, sharing)?;
        // SAFETY: the call only writes its result.
        let id = written(|group| unsafe { self.api.cuMulticastCreate(group, &properties) })?;
        Ok(RawMulticast { device, id })
    }

    unsafe fn export_multicast(&self, group: RawMulticast) -> Result<Exported> {
        // SAFETY: the group is live.
        unsafe { self.export_handle(group.id, group.device) }
    }

    unsafe fn import_multicast(&self, device: Ordinal, exported: &Exported) -> Result<RawMulticast> {
        // SAFETY: the export is this backend's.
        Ok(RawMulticast { device, id: unsafe { self.import_handle(exported, device)? } })
    }

    unsafe fn add_multicast_device(&self, group: RawMulticast, device: Ordinal) -> Result<()> {
        let _current = self.enter_relaxed(device)?;
        // SAFETY: the group is live.
        unsafe { self.api.cuMulticastAddDevice(group.id, self.handle(device)?) }
    }

    unsafe fn bind_multicast(&self, group: RawMulticast, segment: RawSegment, bytes: usize) -> Result<()> {
        let _current = self.enter_relaxed(segment.device)?;
        // SAFETY: both are live and have this size.
        unsafe { self.api.cuMulticastBindMem(group.id, 0, segment.id, 0, bytes, 0) }
    }

    unsafe fn unbind_multicast(&self, group: RawMulticast, segment: RawSegment, bytes: usize) -> Result<()> {
        let _current = self.enter_relaxed(segment.device)?;
        // SAFETY: this repeats the bind, and the caller is done with the group.
        unsafe { self.api.cuMulticastUnbind(group.id, self.handle(segment.device)?, 0, bytes) }
    }

    unsafe fn map_multicast(&self, group: RawMulticast, bytes: usize, device: Ordinal) -> Result<Address> {
        // The size is a multiple of the group's granularity, and so is its lowest set bit.
        let alignment = bytes & bytes.wrapping_neg();
        // SAFETY: the group is live and has this size.
        unsafe { self.map_handle(group.id, bytes, alignment, device) }
    }

    unsafe fn unmap_multicast(
        &self,
        _: RawMulticast,
        bytes: usize,
        device: Ordinal,
        address: Address,
    ) -> Result<()> {
        // SAFETY: the caller is done with the mapping.
        unsafe { self.unmap_handle(address, bytes, device) }
    }

    unsafe fn release_multicast(&self, group: RawMulticast) -> Result<()> {
        // SAFETY: the caller gives the group up.
        unsafe { self.release_handle(group.id, group.device) }
    }
}
