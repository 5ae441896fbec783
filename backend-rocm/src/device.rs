//! Describing devices.

use symgpu_driver::{text_of, written};
use symgpu_hal::Result;
use symgpu_hal::raw::{DeviceInfo, Ordinal, Uuid};

use crate::Rocm;
use crate::api::{self, Properties};

impl Rocm {
    /// The processor, such as `gfx942`. Code that is built for it alone runs with any of its features.
    pub(crate) fn architecture(&self, device: Ordinal) -> Result<String> {
        let mut properties = Properties { before: [0; _], architecture: [0; _], after: [0; _] };
        // SAFETY: the structure has the layout that the function's name fixes.
        unsafe { self.api.hipGetDevicePropertiesR0600(&mut properties, self.handle(device)?)? };
        Ok(text_of(&properties.architecture).split(':').next().unwrap_or_default().to_owned())
    }

    pub(crate) fn describe(&self, device: Ordinal) -> Result<DeviceInfo> {
        let handle = self.handle(device)?;
        let get = |attribute| {
            // SAFETY: the call only writes its result.
            written(|value| unsafe { self.api.hipDeviceGetAttribute(value, attribute, handle) })
                .map(|value: i32| value.max(0) as u32)
        };
        let (mut name, mut bus) = ([0; 256], [0; 32]);
        // SAFETY: each length is its buffer's.
        let (serial, memory) = unsafe {
            self.api.hipDeviceGetName(name.as_mut_ptr(), name.len() as i32, handle)?;
            self.api.hipDeviceGetPCIBusId(bus.as_mut_ptr(), bus.len() as i32, handle)?;
            let serial = written(|serial| self.api.hipDeviceGetUuid(serial, handle))?;
            (serial, written(|bytes| self.api.hipDeviceTotalMem(bytes, handle))?)
        };
        let mut info =
            DeviceInfo::new(text_of(&name), identity(&text_of(&serial), &text_of(&bus)), memory as u64);
        info.architecture = self.architecture(device)?;
        info.multiprocessors = get(api::COMPUTE_UNITS)?;
        info.warp_size = get(api::WARP_SIZE)?;
        info.max_threads_per_block = get(api::MAX_THREADS_PER_BLOCK)?;
        info.max_threads_per_multiprocessor = get(api::MAX_THREADS_PER_UNIT)?;
        info.max_block = [get(api::MAX_BLOCK_X)?, get(api::MAX_BLOCK_Y)?, get(api::MAX_BLOCK_Z)?];
        info.max_grid = [get(api::MAX_GRID_X)?, get(api::MAX_GRID_Y)?, get(api::MAX_GRID_Z)?];
        info.max_shared_memory_per_block = get(api::MAX_SHARED_MEMORY)? as usize;
        info.cooperative_launch = get(api::COOPERATIVE_LAUNCH)? != 0;
        info.hardware_queues = self.hardware_queues;
        info.concurrent_processes = true;
        Ok(info)
    }
}

/// The serial number, then the PCI address. HIP's UUID is only the first, in hexadecimal digits: some GPUs
/// have none, and the partitions of one GPU may share it.
fn identity(serial: &str, bus: &str) -> Uuid {
    let number = |text: &str| {
        text.chars()
            .filter_map(|digit| digit.to_digit(16))
            .fold(0u64, |sum, digit| sum << 4 | u64::from(digit))
    };
    Uuid((u128::from(number(serial)) << 64 | u128::from(number(bus))).to_be_bytes())
}

/// The PCI domain in an [`identity`], and its bus, device and function as the kernel driver packs them.
pub(crate) fn pci_address(device: Uuid) -> (u32, u32) {
    let digits = u128::from_be_bytes(device.0) as u64;
    let field = |shift: u32, mask: u64| (digits >> shift & mask) as u32;
    (field(20, u32::MAX.into()), field(12, 0xFF) << 8 | field(4, 0x1F) << 3 | field(0, 7))
}

/// The hardware queues that streams of one priority share. The runtime reads this once, when it starts.
pub(crate) fn hardware_queues() -> u32 {
    let requested = std::env::var("GPU_MAX_HW_QUEUES").ok().and_then(|count| count.trim().parse().ok());
    requested.filter(|&count| count > 0).unwrap_or(4)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_with_one_serial_number_or_none_are_told_apart() {
        let serial = "0123456789abcdef";
        assert_eq!(identity(serial, "0000:c5:00.1").to_string(), "01234567-89ab-cdef-0000-0000000c5001");
        assert_ne!(identity(serial, "0000:c5:00.0"), identity(serial, "0000:c5:00.1"));
        assert_ne!(identity("XX", "0000:03:00.0"), identity("XX", "0000:04:00.0"));
    }

    #[test]
    fn the_pci_address_can_be_read_back() {
        assert_eq!(pci_address(identity("ffff", "0002:c5:1f.3")), (2, 0xC5FB));
    }
}
