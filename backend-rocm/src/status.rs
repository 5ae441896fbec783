//! Turning the runtime's statuses into errors.

use symgpu_driver::describe_status;
use symgpu_hal::{Error, ErrorKind};

use crate::api::Api;

pub(crate) const NO_DEVICE: i32 = 100;
pub(crate) const NOT_FOUND: i32 = 500;
pub(crate) const NOT_READY: i32 = 600;
pub(crate) const PEER_ALREADY_ENABLED: i32 = 704;
pub(crate) const CAPTURE_ISOLATION: i32 = 905;

/// The kind of a `hipError_t`, and what a user can do about it.
fn classify(status: i32) -> (ErrorKind, &'static str) {
    use ErrorKind::*;
    match status {
        1 | 9 | 17 | 101 | 400 | 709 => (InvalidArgument, ""),
        2 => (OutOfMemory, "; free memory or ask for less"),
        35 => (Unavailable, "; install an amdgpu driver that matches the runtime"),
        3 | 4 | NO_DEVICE => (Unavailable, ""),
        209 => (InvalidKernel, "; build the module for this device"),
        98 | 200 | 218 | 300 | 302 | 303 | NOT_FOUND => (InvalidKernel, ""),
        304 => (System, ""),
        701 | 720 => (LimitExceeded, "; launch fewer threads or blocks"),
        53 | 214 | 700 | 702 | 710 | 719 => {
            (DeviceLost, "; the device stays unusable until the process restarts")
        }
        217 | 801 => (Unsupported, ""),
        401 | 900..=908 => (InvalidState, ""),
        _ => (Driver, ""),
    }
}

impl Api {
    /// The error for a `hipError_t` that `call` returned.
    #[cold]
    pub(crate) fn failure(&self, call: &str, status: i32) -> Error {
        // SAFETY: for any status, the runtime gives a static string or fails.
        let meaning = unsafe { describe_status(status, self.hipDrvGetErrorName, self.hipDrvGetErrorString) };
        self.forget_last_error();
        let (kind, advice) = classify(status);
        Error::new(kind, format!("{call} failed: {meaning}{advice}")).with_vendor_code(status)
    }

    /// HIP keeps each thread's last error, where another library's check would take it for its own.
    pub(crate) fn forget_last_error(&self) {
        // SAFETY: the call has no arguments.
        unsafe { (self.hipGetLastError)() };
    }
}
