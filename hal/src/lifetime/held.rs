//! A value that outlives the work that uses it.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use crate::lifetime::{Place, Resource};
use crate::platform::Platform;
use crate::timeline::UseLog;

/// A shared value that is dropped only when its clones, the queued work and the graphs that
/// [keep](crate::extend::Usage::keep) it are all gone. That may be on another thread, and the drop must not block.
pub struct Held<T: Send + Sync + 'static>(pub(crate) Arc<Holder<T>>);

pub(crate) struct Holder<T: Send + Sync + 'static> {
    platform: Platform,
    uses: UseLog,
    value: ManuallyDrop<T>,
}

impl<T: Send + Sync + 'static> Held<T> {
    /// Takes `value`, for use by work on `platform`.
    pub fn new(platform: &Platform, value: T) -> Self {
        let value = ManuallyDrop::new(value);
        Self(Arc::new(Holder { platform: platform.clone(), uses: UseLog::default(), value }))
    }
}

impl<T: Send + Sync + 'static> Clone for Held<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Send + Sync + 'static> Deref for Held<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T: Send + Sync + 'static> Resource for Holder<T> {
    fn platform(&self) -> &Platform {
        &self.platform
    }

    fn uses(&self) -> &UseLog {
        &self.uses
    }

    fn place(&self) -> Place {
        Place::Anywhere
    }
}

impl<T: Send + Sync + 'static> Drop for Holder<T> {
    fn drop(&mut self) {
        // SAFETY: this is the only place that takes the value, and nothing reads it afterwards.
        let value = unsafe { ManuallyDrop::take(&mut self.value) };
        self.platform.after(self.uses.take(), move || drop(value));
    }
}

impl<T: Send + Sync + 'static> fmt::Debug for Held<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Held").finish_non_exhaustive()
    }
}
