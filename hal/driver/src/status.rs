//! A driver's failures as errors.

use std::ffi::{CStr, c_char};

use symgpu_hal::{Error, ErrorKind};

/// The same cause and code as an [`Unavailable`](ErrorKind::Unavailable), for a driver that did not start.
pub fn unavailable(error: &Error) -> Error {
    Error::new(ErrorKind::Unavailable, error.cause()).with_code_of(error)
}

/// A status in the driver's own words, if it has any.
///
/// # Safety
///
/// For any status, each function writes a static string and returns 0, or returns something else.
pub unsafe fn describe_status(
    status: i32,
    name: unsafe extern "C" fn(i32, *mut *const c_char) -> i32,
    description: unsafe extern "C" fn(i32, *mut *const c_char) -> i32,
) -> String {
    let texts = [name, description].map(|function| {
        let mut text = std::ptr::null();
        // SAFETY: the caller vouches for the function.
        unsafe {
            (function(status, &mut text) == 0 && !text.is_null())
                .then(|| CStr::from_ptr(text).to_string_lossy())
        }
    });
    match texts {
        [Some(name), Some(description)] => format!("{name}, {description}"),
        _ => format!("unknown status {status}"),
    }
}

/// The error for a name that a module lacks.
pub fn no_such_kernel(name: &str) -> Error {
    Error::new(
        ErrorKind::InvalidKernel,
        format!("the module has no kernel '{name}'; is it declared extern \"C\"?"),
    )
}
