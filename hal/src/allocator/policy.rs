//! Scopes that change how the calling thread allocates.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;

use symgpu_base::error::{Error, ErrorKind, Result};

thread_local! {
    static NO_GROWTH_DEPTH: Cell<usize> = const { Cell::new(0) };
    static UNCACHED_DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// While one lives, a call on this thread that would allocate from the driver or build a plan fails with
/// [`ErrorKind::GrowthForbidden`]. Cached memory is still handed out, after a wait of up to two seconds if
/// queued work still uses all that fits. Scopes nest.
///
/// ```
/// # use symgpu_hal::{ErrorKind, NoGrowth};
/// # symgpu_mock::Mock::new().run_platform(|platform| {
/// # let device = platform.device(0)?;
/// let _scope = NoGrowth::enter();
/// assert_eq!(device.alloc::<u8>(1 << 20).unwrap_err().kind(), ErrorKind::GrowthForbidden);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Debug)]
#[must_use = "the scope ends when this is dropped"]
pub struct NoGrowth(PhantomData<*const ()>);

impl NoGrowth {
    /// Begins the scope.
    pub fn enter() -> Self {
        NO_GROWTH_DEPTH.set(NO_GROWTH_DEPTH.get() + 1);
        Self(PhantomData)
    }

    pub(crate) fn is_active() -> bool {
        NO_GROWTH_DEPTH.get() > 0
    }

    /// Fails inside a scope. A library calls this before it grows, with the thing that it needs and its size.
    pub fn check(need: impl fmt::Display) -> Result<()> {
        if !Self::is_active() {
            return Ok(());
        }
        let cause =
            format!("growth is forbidden here, and the call needs {need}; run it once before the scope");
        Err(Error::new(ErrorKind::GrowthForbidden, cause))
    }
}

impl Drop for NoGrowth {
    fn drop(&mut self) {
        NO_GROWTH_DEPTH.set(NO_GROWTH_DEPTH.get() - 1);
    }
}

/// While one lives, this thread's allocations come from the driver at their exact size, and go back to it when
/// they are dropped. Scopes nest.
#[derive(Debug)]
#[must_use = "the scope ends when this is dropped"]
pub struct Uncached(PhantomData<*const ()>);

impl Uncached {
    /// Begins the scope.
    pub fn enter() -> Self {
        UNCACHED_DEPTH.set(UNCACHED_DEPTH.get() + 1);
        Self(PhantomData)
    }

    #[inline]
    pub(crate) fn is_active() -> bool {
        UNCACHED_DEPTH.get() > 0
    }
}

impl Drop for Uncached {
    fn drop(&mut self) {
        UNCACHED_DEPTH.set(UNCACHED_DEPTH.get() - 1);
    }
}
