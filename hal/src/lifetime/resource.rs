//! What queued work can use.

use crate::platform::Platform;
use crate::raw::{Address, Ordinal};
use crate::timeline::UseLog;

/// Where a resource can be used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Device(Ordinal),
    Pinned,
    Anywhere,
}

/// Something that queued work can use.
pub(crate) trait Resource: Send + Sync + 'static {
    fn platform(&self) -> &Platform;
    fn uses(&self) -> &UseLog;
    fn place(&self) -> Place;

    /// Whether it is symmetric memory whose peer offsets are at one of these addresses.
    fn lies_in(&self, _segments: &[Address]) -> bool {
        false
    }

    /// Whether it is only lent for a while, so that no graph can keep it.
    fn is_scoped(&self) -> bool {
        false
    }
}
