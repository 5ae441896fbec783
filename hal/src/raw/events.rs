//! Points in a stream that the host and other streams can wait for.

use std::time::Duration;

use super::{Ordinal, RawEvent, RawStream, lacks};
use crate::Result;

/// Events.
///
/// **Ordering.** An event stands for the work that was queued on a stream before its latest recording. A
/// wait takes that meaning when it is queued: recording again or destroying the event does not change it.
///
/// **Visibility.** After a wait, or after a query has returned `true`, all writes of that work are visible.
///
/// # Safety
///
/// A query returns `true` only once that work has finished: the safe layer then reuses its memory.
pub unsafe trait Events {
    /// Creates an event. Only a `timed` one can measure time, and it may cost more to record.
    fn create_event(&self, device: Ordinal, timed: bool) -> Result<RawEvent>;

    /// Destroys an event, which may still be pending.
    ///
    /// # Safety
    ///
    /// The handle is not used again.
    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()>;

    /// Records the event on a stream of its own device.
    ///
    /// # Safety
    ///
    /// Both handles are live.
    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()>;

    /// Holds a stream, on any device, until the recorded event is reached.
    ///
    /// # Safety
    ///
    /// Both handles are live.
    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()>;

    /// Whether the recorded event has been reached. It never waits.
    ///
    /// # Safety
    ///
    /// The handle is live.
    unsafe fn query_event(&self, event: RawEvent) -> Result<bool>;

    /// The time between two timed events of one device, both reached. Zero if `end` came first.
    ///
    /// # Safety
    ///
    /// Both handles are live.
    unsafe fn elapsed(&self, _start: RawEvent, _end: RawEvent) -> Result<Duration> {
        lacks("timed events")
    }
}
