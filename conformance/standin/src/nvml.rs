//! The calls of NVML that tell how devices are connected. A device's handle is one more than its number.

use std::ffi::{CStr, c_char};

use symgpu_hal::raw::LinkKind;

use crate::driver::{Handle, Out, Vendor, setting};

const NOT_FOUND: i32 = 6;
const NOT_SUPPORTED: u32 = 5;

crate::exports! {
    call: Vendor::Cuda;

    fn nvmlInit_v2() { Ok(()) }
    fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, out: Out<Handle>) {
        let wanted = CStr::from_ptr(uuid).to_string_lossy();
        let mut known = if setting("ISOLATED") == Some(1) { call.visible_devices()? } else { 0..call.device_count()? };
        let device =
            known.find(|&device| call.info(device as i32).is_ok_and(|info| format!("GPU-{}", info.uuid) == wanted));
        out.set(device.ok_or(NOT_FOUND)? as Handle + 1)
    }
    fn nvmlDeviceGetP2PStatus(device: Handle, peer: Handle, capability: u32, out: Out<u32>) {
        let link = call.link(device as i32 - 1, peer as i32 - 1)?;
        let has = [link.peer_access, link.peer_access, link.kind == LinkKind::NvLink, link.native_atomics];
        out.set(if has.get(capability as usize) == Some(&true) { 0 } else { NOT_SUPPORTED })
    }
}
