//! Points in a stream.

use std::sync::Arc;
use std::time::Duration;

use symgpu_base::error::{Error, ErrorKind, Result};

use crate::platform::Platform;
use crate::raw::RawEvent;
use crate::stream::queue::Stream;
use crate::submit::Usage;
use crate::timeline::{ErrorState, Recording, Timeline, TimelineState, time_allowed};

/// A point in a stream, which is reached when all work queued before it is done.
///
/// It can be awaited. Clones are the same point.
///
/// ```
/// # symgpu_mock::Mock::new().run_platform(|platform| {
/// # let device = platform.device(0)?;
/// let (producer, consumer) = (device.stream()?, device.stream()?);
/// let values = producer.upload(&[1, 2, 3])?;
/// consumer.wait(&producer.record()?)?;
/// assert_eq!(consumer.download(&values)?, [1, 2, 3]);
/// # Ok(()) }).unwrap();
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("event {:#x} of stream {:#x}", self.0.raw.id, self.0.timeline.raw.id)]
pub struct Event(Arc<Mark>);

struct Mark {
    raw: RawEvent,
    timeline: Arc<Timeline>,
    point: Point,
    timed: bool,
    error_states: Vec<Arc<dyn ErrorState>>,
}

enum Point {
    Queued(u64),
    Captured(Arc<Recording>),
    /// In another library's capture.
    Foreign,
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
        let (raw, point, error_states) = timeline.submit(&Usage::new(), |state| {
            let point = match state.recording() {
                Some(recording) => Point::Captured(recording.clone()),
                None if state.is_capturing() => Point::Foreign,
                None => Point::Queued(state.submitted),
            };
            Ok((record(timeline, state)?, point, timeline.error_states.all()))
        })?;
        Ok(Event(Arc::new(Mark { raw, timeline: timeline.clone(), point, timed, error_states })))
    }

    /// Takes over an untimed event that was just recorded after the work `number`.
    pub(crate) fn queued_event(&self, raw: RawEvent, number: u64) -> Event {
        let (timeline, point) = (self.timeline().clone(), Point::Queued(number));
        let error_states = timeline.error_states.all();
        Event(Arc::new(Mark { raw, timeline, point, timed: false, error_states }))
    }

    /// Holds this stream's later work until `event` is reached. The host does not wait.
    ///
    /// Waiting for an event of a capture makes this stream part of that capture.
    #[track_caller]
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.platform().call("Stream::wait", || {
            self.platform().require_same(&event.0.timeline.platform)?;
            let timeline = self.timeline();
            match &event.0.point {
                Point::Captured(recording) => return self.join_capture(recording, event.0.raw),
                Point::Foreign if !timeline.is_capturing() => {
                    // SAFETY: the event is borrowed for the call.
                    return unsafe { timeline.wait_foreign(event.0.raw) };
                }
                _ => {}
            }
            let mut usage = Usage::new();
            if event.0.timeline.may_be_waiting() {
                usage.may_wait();
            }
            timeline.submit(&usage, |state| {
                if state.is_capturing() {
                    let cause = "a capture cannot wait for an event from outside it; wait before the launch";
                    return Err(Error::new(ErrorKind::InvalidState, cause));
                }
                event.0.error_states.iter().for_each(|error_state| {
                    timeline.error_states.add(error_state, state.submitted, state.submitted)
                });
                // SAFETY: both are borrowed for the call.
                unsafe { timeline.platform.backend().wait_event(timeline.raw, event.0.raw) }
            })
        })
    }
}

impl Event {
    /// Whether it has been reached. An error says that the work before it failed.
    #[track_caller]
    pub fn is_reached(&self) -> Result<bool> {
        self.0.timeline.platform.call("Event::is_reached", || self.poll())
    }

    /// Waits until it is reached, within its stream's timeout.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.synchronize_within(self.timeout())
    }

    /// Waits until it is reached. After a timeout the work stays queued, and may be waited for again.
    #[track_caller]
    pub fn synchronize_within(&self, timeout: Duration) -> Result<()> {
        let platform = &self.0.timeline.platform;
        platform.call("Event::synchronize", || {
            platform.wait_for(&"the work on a stream", timeout, || Ok(self.poll()?.then_some(())))
        })
    }

    /// The device's time from `start` to this event. It waits for both, which are timed and on one device.
    #[track_caller]
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        let platform = &self.0.timeline.platform;
        platform.call("Event::elapsed_since", || {
            platform.require_same(&start.0.timeline.platform)?;
            if !(self.0.timed && start.0.timed) || self.0.raw.device != start.0.raw.device {
                return Err(Error::invalid("both events must come from Stream::record_timed, on one device"));
            }
            start.synchronize()?;
            self.synchronize()?;
            // SAFETY: both are borrowed for the call.
            unsafe { platform.backend().elapsed(start.0.raw, self.0.raw) }
        })
    }

    /// The driver's handle, which another library may wait for while this event lives. It must not record it.
    pub fn native(&self) -> u64 {
        self.0.raw.id
    }

    pub(crate) fn platform(&self) -> &Platform {
        &self.0.timeline.platform
    }

    pub(crate) fn timeout(&self) -> Duration {
        time_allowed(self.0.timeline.timeout, &self.0.error_states)
    }

    /// Its stream, and the number of the last work before it.
    pub(crate) fn position(&self) -> Result<(&Arc<Timeline>, u64)> {
        let Point::Queued(number) = self.0.point else {
            let cause = "the event is part of a capture, so it is never reached; record one after the launch";
            return Err(Error::new(ErrorKind::InvalidState, cause));
        };
        Ok((&self.0.timeline, number))
    }

    /// Whether it is reached, or never will be. This does not count as the caller's wait.
    pub(crate) fn is_over(&self) -> bool {
        // SAFETY: `self` owns the event.
        self.position()
            .and_then(|(timeline, number)| unsafe { timeline.peek(number, self.0.raw) })
            .unwrap_or(true)
    }

    /// How the work before an event that is over has ended. A failure is still reported to the next wait.
    pub(crate) fn outcome(&self) -> Result<()> {
        self.query()?;
        self.0.error_states.iter().try_for_each(|error_state| error_state.check())
    }

    fn query(&self) -> Result<bool> {
        let (timeline, number) = self.position()?;
        // SAFETY: `self` owns the event.
        let reached = unsafe { timeline.platform.backend().query_event(self.0.raw) }?;
        if reached {
            timeline.complete(number);
        }
        Ok(reached)
    }

    pub(crate) fn poll(&self) -> Result<bool> {
        let (reached, (_, number)) = (self.query()?, self.position()?);
        // After the query: work that gives up says so before it ends.
        for error_state in &self.0.error_states {
            self.0.timeline.error_states.report(error_state)?;
        }
        if reached && !self.0.error_states.is_empty() {
            self.0.timeline.error_states.succeeded(number);
        }
        Ok(reached)
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        match self.point {
            Point::Queued(_) if !self.timed => self.timeline.recycle(self.raw),
            _ => self.timeline.destroy_event(self.raw),
        }
    }
}
