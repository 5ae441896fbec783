//! Leaving nothing behind when a sequence of calls fails halfway.

use std::fmt;

use crate::Result;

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

impl<F: FnOnce() -> Result<()>> fmt::Debug for Undo<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Undo").finish_non_exhaustive()
    }
}
