//! Statuses, and refusals that carry them.

use std::ffi::{CStr, c_char};

use symgpu_hal::{Error, ErrorKind};

macro_rules! statuses {
    ($($name:ident = $value:literal, $text:literal;)*) => {
        $(pub(crate) const $name: i32 = $value;)*

        /// A static string, as both drivers give for a status that they know.
        pub(crate) fn describe(status: i32) -> Reply<*const c_char> {
            let text: &CStr = match status {
                $($value => $text,)*
                _ => return Err(INVALID_VALUE.into()),
            };
            Ok(text.as_ptr())
        }
    };
}

statuses! {
    INVALID_VALUE = 1, c"invalid argument";
    OUT_OF_MEMORY = 2, c"out of memory";
    NOT_INITIALIZED = 3, c"not initialised";
    NO_DEVICE = 100, c"no device";
    INVALID_DEVICE = 101, c"invalid device";
    INVALID_IMAGE = 200, c"invalid image";
    INVALID_CONTEXT = 201, c"invalid context";
    INVALID_PTX = 218, c"invalid PTX";
    OPERATING_SYSTEM = 304, c"an operating system call failed";
    INVALID_HANDLE = 400, c"invalid handle";
    ILLEGAL_STATE = 401, c"illegal state";
    NOT_FOUND = 500, c"not found";
    NOT_READY = 600, c"not ready";
    ILLEGAL_ADDRESS = 700, c"illegal memory access";
    PEER_ALREADY_ENABLED = 704, c"peer access is already enabled";
    ALREADY_REGISTERED = 712, c"the memory is already registered";
    LAUNCH_TOO_LARGE = 720, c"too many blocks in a cooperative launch";
    NOT_SUPPORTED = 801, c"not supported";
    CAPTURE_UNSUPPORTED = 900, c"not permitted during a capture";
    CAPTURE_MERGE = 902, c"two captures would merge";
    CAPTURE_UNMATCHED = 903, c"the capture began on another stream";
    CAPTURE_UNJOINED = 904, c"the capture has unjoined work";
    CAPTURE_ISOLATION = 905, c"a dependency would cross a capture's boundary";
    CAPTURED_EVENT = 907, c"the event was recorded in a capture";
    UNKNOWN = 999, c"unknown error";
}

pub(crate) type Reply<T = ()> = Result<T, Refusal>;

/// A failed call. With a `misuse`, the caller broke a precondition; without, a right program can meet it.
pub(crate) struct Refusal {
    pub status: i32,
    pub misuse: Option<String>,
}

pub(crate) fn misuse(status: i32, what: impl ToString) -> Refusal {
    Refusal { status, misuse: Some(what.to_string()) }
}

pub(crate) fn require(holds: bool, status: i32, otherwise: &str) -> Reply {
    if holds { Ok(()) } else { Err(misuse(status, otherwise)) }
}

impl From<i32> for Refusal {
    fn from(status: i32) -> Self {
        Self { status, misuse: None }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidArgument => misuse(INVALID_VALUE, error),
            ErrorKind::InvalidState => misuse(ILLEGAL_STATE, error),
            ErrorKind::OutOfMemory => OUT_OF_MEMORY.into(),
            ErrorKind::InvalidKernel => INVALID_PTX.into(),
            ErrorKind::LimitExceeded => LAUNCH_TOO_LARGE.into(),
            ErrorKind::Unsupported => NOT_SUPPORTED.into(),
            ErrorKind::DeviceLost | ErrorKind::CheckFailed => ILLEGAL_ADDRESS.into(),
            ErrorKind::System => OPERATING_SYSTEM.into(),
            _ => misuse(UNKNOWN, error),
        }
    }
}

impl From<rustix::io::Errno> for Refusal {
    fn from(_: rustix::io::Errno) -> Self {
        OPERATING_SYSTEM.into()
    }
}
