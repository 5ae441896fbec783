//! A Rust value that a driver keeps, and later drops.

use std::any::Any;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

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
