//! The order of the locks that one call can hold together, which debug builds check.
//!
//! A thread may wait for a lock only if it holds none of a higher rank. Trying one is always allowed. A lock that has
//! no rank is either taken before all of these, as a communicator's is, or nothing is locked under it.

use std::cell::Cell;
use std::time::{Duration, Instant};

use parking_lot::lock_api::{self, GuardNoSend, RawMutex, RawMutexTimed};

/// A graph's handle, during its launch.
pub const GRAPH: usize = 0;
/// A device's quiescence lock.
pub const QUIESCENCE: usize = 1;
/// A serial. Several are locked in the order of their addresses.
pub const SERIAL: usize = 2;
/// A stream's timeline. Only the end of a capture holds several. The submit lock is taken under it.
pub const TIMELINE: usize = 3;
/// A capture in progress.
pub const RECORDING: usize = 4;
/// A pool of the allocator.
pub const POOL: usize = 5;
/// A deferred-drop or deferred-free queue.
pub const DEFERRED: usize = 6;

thread_local! {
    /// How many locks of each rank this thread holds.
    static HELD: [Cell<u32>; DEFERRED + 1] = const { [const { Cell::new(0) }; _] };
}

/// A mutex that has one of the ranks above.
pub type RankedMutex<T, const RANK: usize, R = parking_lot::RawMutex> = lock_api::Mutex<Ranked<R, RANK>, T>;

/// The raw lock of a [`RankedMutex`].
#[derive(Debug)]
pub struct Ranked<R, const RANK: usize>(R);

#[inline]
fn check(rank: usize) {
    debug_assert!(
        HELD.with(|held| held[rank + 1..].iter().all(|count| count.get() == 0)),
        "a lock of rank {rank} is taken under one of a higher rank"
    );
}

#[inline]
fn count(rank: usize, change: i32) {
    if cfg!(debug_assertions) {
        HELD.with(|held| held[rank].set(held[rank].get().wrapping_add_signed(change)));
    }
}

/// Gives a rank to the guard that `lock` waits for, of a lock that is no [`RankedMutex`].
#[inline]
pub fn ranked<G>(rank: usize, lock: impl FnOnce() -> G) -> impl Sized {
    check(rank);
    count(rank, 1);
    scopeguard::guard(lock(), move |_| count(rank, -1))
}

// SAFETY: every call reaches the inner lock unchanged.
unsafe impl<R: RawMutex, const RANK: usize> RawMutex for Ranked<R, RANK> {
    const INIT: Self = Self(R::INIT);
    type GuardMarker = GuardNoSend;

    #[inline]
    fn lock(&self) {
        check(RANK);
        self.0.lock();
        count(RANK, 1);
    }

    #[inline]
    fn try_lock(&self) -> bool {
        let locked = self.0.try_lock();
        count(RANK, locked.into());
        locked
    }

    #[inline]
    unsafe fn unlock(&self) {
        count(RANK, -1);
        // SAFETY: the caller holds the lock.
        unsafe { self.0.unlock() }
    }
}

// SAFETY: as for `RawMutex`.
unsafe impl<const RANK: usize> RawMutexTimed for Ranked<parking_lot::RawMutex, RANK> {
    type Duration = Duration;
    type Instant = Instant;

    fn try_lock_for(&self, timeout: Duration) -> bool {
        self.try_lock_until(Instant::now() + timeout)
    }

    fn try_lock_until(&self, deadline: Instant) -> bool {
        let locked = self.0.try_lock_until(deadline);
        count(RANK, locked.into());
        locked
    }
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;

    #[test]
    fn only_waiting_against_the_order_is_refused() {
        let (serial, pool) = (RankedMutex::<_, SERIAL>::new(()), RankedMutex::<_, POOL>::new(()));
        drop((serial.lock(), pool.lock()));
        let _pool = pool.lock();
        assert!(serial.try_lock().is_some());
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(serial.lock()))).is_err());
    }
}
