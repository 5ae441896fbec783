//! Points in a stream.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::lifetime::{Fate, Recording, Timeline, TimelineState, Usage};
use crate::raw::RawEvent;
use crate::{Error, ErrorKind, Result, Stream};

/// A point in a stream, which is reached when all work queued before it is done.
pub struct Event {
    raw: RawEvent,
    timeline: Arc<Timeline>,
    point: Point,
    timed: bool,
    fates: Vec<Arc<dyn Fate>>,
    timeout: Duration,
}

enum Point {
    Queued(u64),
    Captured(Arc<Recording>),
}

impl Stream {
    /// Marks the end of the work queued so far.
    #[track_caller]
    pub fn record(&self) -> Result<Event> {
        self.platform().call("Stream::record", || self.event(false, Timeline::record_event))
    }

    /// As [`record`](Self::record), for use with [`Event::elapsed_since`]. It cannot be captured.
    #[track_caller]
    pub fn record_timed(&self) -> Result<Event> {
        self.platform().call("Stream::record_timed", || {
            self.refuse_capture()?;
            self.event(true, |timeline, _| {
                let backend = timeline.platform.backend();
                let event = backend.create_event(timeline.raw.device, true)?;
                // SAFETY: the event is new, and `self` keeps the stream.
                unsafe { backend.record_event(event, timeline.raw) }
                    .inspect_err(|_| timeline.destroy_event(event))?;
                Ok(event)
            })
        })
    }

    fn event(
        &self,
        timed: bool,
        record: impl FnOnce(&Timeline, &mut TimelineState) -> Result<RawEvent>,
    ) -> Result<Event> {
        let timeline = self.timeline();
        let (raw, point, fates) = timeline.submit(&Usage::new(), |state| {
            let point = state.recording().cloned().map_or(Point::Queued(state.submitted), Point::Captured);
            Ok((record(timeline, state)?, point, timeline.watchlist.fates()))
        })?;
        Ok(Event { raw, timeline: timeline.clone(), point, timed, fates, timeout: self.timeout() })
    }

    /// Holds this stream's later work until `event` is reached. The host does not wait.
    ///
    /// Waiting for an event of a capture makes this stream part of that capture.
    #[track_caller]
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.platform().call("Stream::wait", || {
            self.platform().require_same(&event.timeline.platform)?;
            let timeline = self.timeline();
            if let Point::Captured(recording) = &event.point {
                return self.join_capture(recording, event.raw);
            }
            let mut usage = Usage::new();
            if event.timeline.may_be_waiting() {
                usage.may_wait();
            }
            timeline.submit(&usage, |state| {
                if state.recording().is_some() {
                    let cause = "a capture cannot wait for an event from outside it; wait before the launch";
                    return Err(Error::new(ErrorKind::InvalidState, cause));
                }
                event.fates.iter().for_each(|fate| timeline.watchlist.add(fate, state.submitted));
                // SAFETY: both are borrowed for the call.
                unsafe { timeline.platform.backend().wait_event(timeline.raw, event.raw) }
            })
        })
    }
}

impl Event {
    /// Whether it has been reached. An error says that the work before it failed.
    #[track_caller]
    pub fn is_reached(&self) -> Result<bool> {
        self.timeline.platform.call("Event::is_reached", || self.poll())
    }

    /// Waits until it is reached, within its stream's timeout.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        // A team's own deadline goes first, as its error names the rank at fault.
        let team_time = self.fates.iter().map(|fate| fate.timeout()).max().unwrap_or_default();
        self.synchronize_within(self.timeout.saturating_add(team_time))
    }

    /// Waits until it is reached. After a timeout the work stays queued, and may be waited for again.
    #[track_caller]
    pub fn synchronize_within(&self, timeout: Duration) -> Result<()> {
        let platform = &self.timeline.platform;
        platform.call("Event::synchronize", || {
            platform.wait_for(&"the work on a stream", timeout, || Ok(self.poll()?.then_some(())))
        })
    }

    /// The device's time from `start` to this event. It waits for both, which are timed and on one device.
    #[track_caller]
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        let platform = &self.timeline.platform;
        platform.call("Event::elapsed_since", || {
            platform.require_same(&start.timeline.platform)?;
            if !(self.timed && start.timed) || self.raw.device != start.raw.device {
                return Err(Error::invalid("both events must come from Stream::record_timed, on one device"));
            }
            start.synchronize()?;
            self.synchronize()?;
            // SAFETY: both are borrowed for the call.
            unsafe { platform.backend().elapsed(start.raw, self.raw) }
        })
    }

    pub(crate) fn poll(&self) -> Result<bool> {
        let Point::Queued(number) = self.point else {
            let cause = "the event is part of a capture, so it is never reached; record one after the launch";
            return Err(Error::new(ErrorKind::InvalidState, cause));
        };
        // SAFETY: `self` owns the event.
        let reached = unsafe { self.timeline.platform.backend().query_event(self.raw) }?;
        if reached {
            self.timeline.complete(number);
        }
        // After the query: work that gives up says so before it ends.
        for fate in &self.fates {
            fate.check().inspect_err(|_| self.timeline.watchlist.reported(fate))?;
        }
        if reached && !self.fates.is_empty() {
            self.timeline.watchlist.succeeded(number);
        }
        Ok(reached)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        match self.point {
            Point::Queued(_) if !self.timed => self.timeline.recycle(self.raw),
            _ => self.timeline.destroy_event(self.raw),
        }
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "event {:#x} of stream {:#x}", self.raw.id, self.timeline.raw.id)
    }
}
