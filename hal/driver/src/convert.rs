//! Conversions between the raw traits' values and what C drivers take.

use std::ffi::{CString, c_void};
use std::time::Duration;

use smallvec::SmallVec;

use symgpu_hal::raw::RawArguments;
use symgpu_hal::{Error, Result};

/// Runs a call that writes its result through a pointer, and returns that result.
#[inline]
pub fn written<T: Default>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&raw mut value)?;
    Ok(value)
}

/// Calls `launch` with an array that points at each argument.
#[inline]
pub fn argument_pointers<T>(arguments: RawArguments<'_>, launch: impl FnOnce(*mut *mut c_void) -> T) -> T {
    let base = arguments.bytes.as_ptr().cast_mut();
    let mut pointers = SmallVec::<[*mut c_void; 16]>::new();
    pointers.extend(arguments.fields.iter().map(|field| base.wrapping_add(field.start).cast()));
    launch(pointers.as_mut_ptr())
}

/// A copy of a module's image that is aligned for a binary, and ends in a zero for text.
pub fn terminated_image(image: &[u8]) -> Vec<u64> {
    let mut words = vec![0; image.len() / 8 + 1];
    bytemuck::cast_slice_mut(&mut words)[..image.len()].copy_from_slice(image);
    words
}

/// `text` as a C string. `what` names it in the error for a zero byte.
pub fn c_string(what: &str, text: &str) -> Result<CString> {
    CString::new(text).map_err(|error| {
        Error::invalid(format!("{what} holds a zero byte at offset {}; remove it", error.nul_position()))
    })
}

/// The text before the first zero of a buffer that a driver filled.
pub fn text_of(buffer: &[u8]) -> String {
    let text = buffer.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).trim().to_owned()
}

/// A driver's time between two events. A negative one is zero.
pub fn milliseconds(time: f32) -> Duration {
    Duration::try_from_secs_f64(f64::from(time) / 1e3).unwrap_or_default()
}
