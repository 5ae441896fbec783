//! Links between devices as NVML reports them. It comes with the driver, and ignores `CUDA_VISIBLE_DEVICES`.

use std::ffi::{CString, c_char, c_void};
use std::sync::LazyLock;

use symgpu_driver::{Library, written};
use symgpu_hal::raw::{Link, LinkKind, Uuid};
use symgpu_hal::{Error, ErrorKind, Result};

// `nvmlGpuP2PCapsIndex_t`.
const READ: u32 = 0;
const WRITE: u32 = 1;
const NVLINK: u32 = 2;
const ATOMICS: u32 = 3;
/// `NVML_P2P_STATUS_OK`.
const SUPPORTED: u32 = 0;

symgpu_driver::function_table! {
    struct Nvml;
    required {
        fn nvmlInit_v2();
        fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, device: *mut *mut c_void);
        fn nvmlDeviceGetP2PStatus(device: *mut c_void, peer: *mut c_void, capability: u32, status: *mut u32);
    }
    optional {}
}

impl Nvml {
    fn load() -> Result<Self> {
        // SAFETY: the library is NVML, whose functions the table declares as `nvml.h` does.
        unsafe {
            let nvml = Self::resolve(&Library::find("NVML", "SYMGPU_NVML_LIBRARY", &["libnvidia-ml.so.1"])?)?;
            nvml.nvmlInit_v2().map(|()| nvml)
        }
    }

    fn failure(&self, call: &str, status: i32) -> Error {
        Error::new(ErrorKind::Driver, format!("{call} failed")).with_vendor_code(status)
    }

    fn link(&self, device: Uuid, peer: Uuid) -> Result<Link> {
        let handle = |uuid| {
            let name = CString::new(format!("GPU-{uuid}")).unwrap_or_default();
            // SAFETY: the name is a C string.
            written(|handle| unsafe { self.nvmlDeviceGetHandleByUUID(name.as_ptr(), handle) })
        };
        let (device, peer) = (handle(device)?, handle(peer)?);
        let has = |capability| {
            // SAFETY: both handles came from NVML.
            written(|status| unsafe { self.nvmlDeviceGetP2PStatus(device, peer, capability, status) })
                .map(|status| status == SUPPORTED)
        };
        let kind = if has(NVLINK)? { LinkKind::NvLink } else { LinkKind::Pcie };
        // Over PCIe, a GPU that has atomics at all has only some of them.
        Ok(Link::new(kind, has(READ)? && has(WRITE)?, kind == LinkKind::NvLink && has(ATOMICS)?))
    }
}

/// `None` where NVML is missing or does not see both devices, as in a container that was given only one.
pub(crate) fn link(device: Uuid, peer: Uuid) -> Option<Link> {
    static NVML: LazyLock<Result<Nvml>> = LazyLock::new(Nvml::load);
    NVML.as_ref().ok()?.link(device, peer).ok()
}
