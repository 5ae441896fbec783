//! A second host thread within a case.

use std::sync::Arc;

use parking_lot::Mutex;
use symgpu_hal::Platform;
use symgpu_hal::raw::Role;

use super::{TIMEOUT, Verdict};
use crate::run::catch;

/// A thread that the backend started, so that a simulator schedules it.
#[must_use = "its failure shows only in `join`"]
pub(crate) struct Task<T> {
    platform: Platform,
    result: Arc<Mutex<Option<Verdict<T>>>>,
}

impl<T: Send + 'static> Task<T> {
    pub fn spawn(platform: &Platform, body: impl FnOnce() -> Verdict<T> + Send + 'static) -> Verdict<Self> {
        let task = Self { platform: platform.clone(), result: Arc::default() };
        let other = Self { platform: platform.clone(), result: task.result.clone() };
        task.release();
        let run = move || {
            other.acquire();
            let verdict = catch(body);
            other.release();
            *other.result.lock() = Some(verdict);
        };
        platform.backend().host().spawn(Role::Service("case"), Box::new(run))?;
        Ok(task)
    }

    pub fn join(self) -> Verdict<T> {
        let verdict =
            self.platform.wait_for(&"a thread of the case", 2 * TIMEOUT, || Ok(self.result.lock().take()))?;
        self.acquire();
        verdict
    }

    fn release(&self) {
        self.platform
            .backend()
            .inspector()
            .inspect(|inspector| inspector.release(Arc::as_ptr(&self.result).addr()));
    }

    fn acquire(&self) {
        self.platform
            .backend()
            .inspector()
            .inspect(|inspector| inspector.acquire(Arc::as_ptr(&self.result).addr()));
    }
}
