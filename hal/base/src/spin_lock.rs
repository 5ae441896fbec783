//! A lock for short stretches, which is released by a plain store.
//!
//! An atomic update costs as much as all the rest of a cached allocation's work, and this saves one of two.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::lock_api::{GuardSend, RawMutex};

/// A raw lock for `lock_api`.
#[derive(Debug)]
pub struct SpinLock(AtomicBool);

impl SpinLock {
    #[cold]
    fn contend(&self) {
        for attempt in 0u64.. {
            match attempt {
                _ if !self.0.load(Ordering::Relaxed) && self.try_lock() => return,
                0..100 => std::hint::spin_loop(),
                100..200 => std::thread::yield_now(),
                _ => std::thread::sleep(Duration::from_micros(50)),
            }
        }
    }
}

// SAFETY: only the thread that sets the flag gets the lock, with acquire and release on either side.
unsafe impl RawMutex for SpinLock {
    const INIT: Self = Self(AtomicBool::new(false));
    type GuardMarker = GuardSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.contend();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        !self.0.swap(true, Ordering::Acquire)
    }

    #[inline]
    unsafe fn unlock(&self) {
        self.0.store(false, Ordering::Release);
    }
}
