//! Conversions between the raw traits' values and what C drivers take.

use std::any::Any;
use std::ffi::{CStr, CString, c_char, c_void};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::raw::RawArguments;
use crate::{Error, ErrorKind, Result};

/// Runs a call that writes its result through a pointer, and returns that result.
#[inline]
pub fn written<T: Default>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&raw mut value)?;
    Ok(value)
}

/// Takes back a step of a sequence, unless the whole sequence succeeds.
#[must_use]
pub struct Undo<F: FnOnce() -> Result<()>>(Option<F>);

impl<F: FnOnce() -> Result<()>> Undo<F> {
    /// Runs `undo` when dropped. Its error is lost, as the caller is already reporting an earlier one.
    pub fn new(undo: F) -> Self {
        Self(Some(undo))
    }

    /// Keeps the step.
    pub fn cancel(mut self) {
        self.0 = None;
    }
}

impl<F: FnOnce() -> Result<()>> Drop for Undo<F> {
    fn drop(&mut self) {
        if let Some(undo) = self.0.take() {
            let _ = undo();
        }
    }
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

/// Turns `owner` into a pointer for [`drop_owner`].
pub fn leak_owner(owner: Box<dyn Any + Send>) -> *mut c_void {
    Box::into_raw(Box::new(owner)).cast()
}

/// A destructor that a driver can call.
///
/// # Safety
///
/// `owner` came from [`leak_owner`], and is dropped once.
pub unsafe extern "C" fn drop_owner(owner: *mut c_void) {
    // SAFETY: `leak_owner` made it from this type.
    let owner = unsafe { Box::from_raw(owner.cast::<Box<dyn Any + Send>>()) };
    // A panic must not unwind into the driver.
    let _ = catch_unwind(AssertUnwindSafe(|| drop(owner)));
}

/// The same cause and code as an [`Unavailable`](ErrorKind::Unavailable), for a driver that did not start.
pub fn unavailable(error: &Error) -> Error {
    let unavailable = Error::new(ErrorKind::Unavailable, error.cause());
    match error.vendor_code() {
        Some(code) => unavailable.with_vendor_code(code),
        None => unavailable,
    }
}

/// The value in `slot`, which `load` makes on first use. A failure is not kept.
pub fn load_once<T>(slot: &Mutex<Option<Arc<T>>>, load: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
    match &mut *slot.lock() {
        Some(loaded) => Ok(loaded.clone()),
        empty => Ok(empty.insert(Arc::new(load()?)).clone()),
    }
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

/// A driver's time between two events. A negative one is zero.
pub fn milliseconds(time: f32) -> Duration {
    Duration::try_from_secs_f64(f64::from(time) / 1e3).unwrap_or_default()
}

/// The error for a name that a module lacks.
pub fn no_such_kernel(name: &str) -> Error {
    Error::new(
        ErrorKind::InvalidKernel,
        format!("the module has no kernel '{name}'; is it declared extern \"C\"?"),
    )
}

impl<F: FnOnce() -> Result<()>> fmt::Debug for Undo<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Undo").finish_non_exhaustive()
    }
}
