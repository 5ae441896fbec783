//! System calls that a test can make fail, and what a forked child inherits.
//!
//! A peer learns of a rank's death when its sockets close. A child that forks without `exec`, as a data loader's worker
//! does, would hold them open, so a fork handler closes them in the child. The child also shares the team's control
//! block with its parent, so a [`Process`] tells it to leave that alone.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
// Unlike parking_lot's, this mutex can be unlocked in a child whose other threads are gone.
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::io::Errno;

/// Makes a system call of a set-up path.
pub(crate) fn syscall<T>(call: impl FnOnce() -> Result<T, Errno>) -> Result<T, Errno> {
    #[cfg(test)]
    if CALLS_UNTIL_FAILURE.replace(CALLS_UNTIL_FAILURE.get().saturating_sub(1)) == 1 {
        return Err(Errno::NOMEM);
    }
    call()
}

#[cfg(test)]
thread_local! {
    /// The call of this thread that fails, counted from 1. It is 0 once that has happened.
    pub(crate) static CALLS_UNTIL_FAILURE: Cell<usize> = const { Cell::new(0) };
}

/// How many forks lie between the first process and this one.
static FORKS: AtomicU32 = AtomicU32::new(0);
/// The descriptors that a child closes.
static UNINHERITED: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

type Locked = MutexGuard<'static, Vec<RawFd>>;

thread_local! {
    /// The lock that the forking thread holds. It has no destructor, so a thread that is ending can still fork.
    static LOCKED: Cell<Option<ManuallyDrop<Locked>>> = const { Cell::new(None) };
}

fn lock() -> Locked {
    UNINHERITED.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    LOCKED.set(Some(ManuallyDrop::new(lock())));
}

extern "C" fn in_parent() {
    drop(LOCKED.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    if let Some(mut descriptors) = LOCKED.take().map(ManuallyDrop::into_inner) {
        // SAFETY: each is open, and its owner does not close it again in a child.
        descriptors.drain(..).for_each(|descriptor| unsafe { rustix::io::close(descriptor) });
    }
}

/// The process that made something.
#[derive(Clone, Copy)]
pub(crate) struct Process(u32);

impl Process {
    pub fn current() -> Self {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers neither allocate nor unwind. Only a lack of memory makes the call fail.
            _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) }
        });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether the caller runs in a forked child of this process.
    #[inline]
    pub fn is_parent(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// A descriptor that is closed in a forked child.
pub(crate) struct Uninherited(ManuallyDrop<OwnedFd>, Process);

impl Uninherited {
    pub fn open(open: impl FnOnce() -> Result<OwnedFd, Errno>) -> Result<Self, Errno> {
        // The lock keeps a fork from coming between the opening and the entry in the list.
        let (process, mut descriptors) = (Process::current(), lock());
        let descriptor = syscall(open)?;
        descriptors.push(descriptor.as_raw_fd());
        Ok(Self(ManuallyDrop::new(descriptor), process))
    }
}

impl AsFd for Uninherited {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        if !self.1.is_parent() {
            let mut descriptors = lock();
            descriptors.retain(|&descriptor| descriptor != self.0.as_raw_fd());
            // SAFETY: this is the only place that drops it.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}
