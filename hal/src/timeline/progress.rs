//! A stream's numbered work, and the events that tell how much of it has finished.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use symgpu_base::error::{Error, ErrorKind, Result, log_failure};
use symgpu_base::lock::{RankedMutex, TIMELINE};

use crate::platform::Platform;
use crate::raw::{RawEvent, RawStream};
use crate::timeline::{Activity, ErrorStates, Recording};

/// Past this many markers, adding one first looks whether all but the last few have passed.
const MARKERS_BEFORE_POLLING: usize = 64;

/// Every so many pieces of work get a marker, whether or not anybody asks.
pub(crate) const MARK_EVERY: u64 = 256;

/// A call that holds a stream for longer is taken to be blocked, as the stream is full.
const LONGEST_CALL: Duration = Duration::from_secs(1);

/// A stream's work, numbered from 1.
#[allow(missing_debug_implementations)]
pub struct Timeline {
    /// The platform of its stream.
    pub platform: Platform,
    /// The stream.
    pub raw: RawStream,
    /// Names it to a checker, and orders streams alike in every run. It is odd, and so no address.
    pub(crate) key: usize,
    pub(crate) completed: AtomicU64,
    /// The last work that may wait for a peer or the host.
    last_waiting: AtomicU64,
    /// The thread that queued it.
    pub(crate) last_waiter: AtomicUsize,
    /// The work that has to pass before more is queued.
    pub(crate) blocked_until: AtomicU64,
    /// How long the host waits for the stream.
    pub(crate) timeout: Duration,
    capturing: AtomicBool,
    /// Whether another library can reach the stream.
    pub(crate) exposed: AtomicBool,
    /// Held while work is queued, which can block on a full stream. Pollers therefore only try it.
    pub(crate) state: RankedMutex<TimelineState, TIMELINE>,
    pub(crate) error_states: ErrorStates,
    pub(crate) activity: Arc<Activity>,
}

/// What a thread holds while it queues work.
#[derive(Default)]
#[allow(missing_debug_implementations)]
pub struct TimelineState {
    /// The number of the latest work.
    pub submitted: u64,
    /// Until this work has passed, the stream may be full.
    pub(crate) full_until: u64,
    /// Whether the thread that holds this state is inside the submit lock, or needs none.
    pub(crate) is_submitting: bool,
    recording: Option<Arc<Recording>>,
    /// Events that stand for a number, oldest first.
    markers: VecDeque<(u64, RawEvent)>,
    spare_events: Vec<RawEvent>,
    /// Whether the work that is being queued goes into another library's graph.
    pub(crate) in_foreign_capture: bool,
    /// Whether the stream was borrowed, and its owner may have destroyed it by now.
    pub(crate) given_back: bool,
    closed: bool,
}

impl TimelineState {
    pub(crate) fn recording(&self) -> Option<&Arc<Recording>> {
        self.recording.as_ref()
    }

    /// Whether the work that is being queued goes into any graph.
    pub(crate) fn is_capturing(&self) -> bool {
        self.recording.is_some() || self.in_foreign_capture
    }
}

impl Timeline {
    pub(crate) fn new(platform: &Platform, raw: RawStream, timeout: Duration) -> Arc<Self> {
        static NEXT_KEY: AtomicUsize = AtomicUsize::new(1);
        let timeline = Arc::new(Self {
            key: NEXT_KEY.fetch_add(2, Ordering::Relaxed),
            platform: platform.clone(),
            raw,
            completed: AtomicU64::new(0),
            last_waiting: AtomicU64::new(0),
            last_waiter: AtomicUsize::new(0),
            blocked_until: AtomicU64::new(0),
            timeout,
            capturing: AtomicBool::new(false),
            exposed: AtomicBool::new(false),
            state: RankedMutex::default(),
            error_states: ErrorStates::default(),
            activity: platform.activity(raw.device),
        });
        timeline.activity.register(&timeline);
        timeline
    }

    /// Whether `number` is already known to have passed. It makes no driver call.
    #[inline]
    pub fn is_known_done(&self, number: u64) -> bool {
        self.completed.load(Ordering::Acquire) >= number
    }

    /// Whether work up to `number` can no longer touch memory. It waits for no work, and says no when in doubt.
    pub fn is_done(&self, number: u64) -> bool {
        self.is_known_done(number)
            || self.state.try_lock().is_some_and(|mut state| self.ask(&mut state, number))
    }

    /// As [`is_done`](Self::is_done), for an answer that a user sees: it lets another thread's call end first.
    pub(crate) fn is_done_after_call(&self, number: u64) -> bool {
        self.is_known_done(number)
            || self.state.try_lock_for(LONGEST_CALL).is_some_and(|mut state| self.ask(&mut state, number))
    }

    fn ask(&self, state: &mut TimelineState, number: u64) -> bool {
        // Recording a marker blocks on a full stream. So first make sure, by one that exists, that it is not full.
        let recent = state.submitted.saturating_sub(MARK_EVERY).min(number);
        let done = self.poll(state, recent).and_then(|done| Ok(done && self.poll(state, number)?));
        done.unwrap_or_else(|error| error.kind() == ErrorKind::DeviceLost)
    }

    /// Asks the driver whether `number` has passed.
    pub(crate) fn poll(&self, state: &mut TimelineState, number: u64) -> Result<bool> {
        if self.is_known_done(number) {
            return Ok(true);
        }
        let index = self.cover(state, number)?;
        let (covered, event) = state.markers[index];
        // SAFETY: markers live until the timeline closes, and a closed one is known to be done.
        let done = unsafe { self.peek(covered, event) }?;
        if done {
            state.spare_events.extend(state.markers.drain(..=index).map(|(_, event)| event));
        }
        Ok(done)
    }

    /// Queries an event that stands for `number`, in a way that a checker does not count as the caller's wait.
    ///
    /// # Safety
    ///
    /// The event is live.
    pub(crate) unsafe fn peek(&self, number: u64, event: RawEvent) -> Result<bool> {
        self.platform.inspect(|inspector| inspector.aside(Some(self.key)));
        // SAFETY: the caller's promise.
        let done = unsafe { self.platform.backend().query_event(event) };
        self.platform.inspect(|inspector| inspector.aside(None));
        if matches!(done, Ok(true)) {
            self.completed.fetch_max(number, Ordering::AcqRel);
        }
        done
    }

    /// Notes that this thread has seen `number` pass.
    pub(crate) fn complete(&self, number: u64) {
        self.platform.inspect(|inspector| inspector.release(self.key));
        self.completed.fetch_max(number, Ordering::AcqRel);
    }

    /// Lets a checker know that this thread relies on what other threads have seen pass.
    pub fn acquire(&self) {
        self.platform.inspect(|inspector| inspector.acquire(self.key));
    }

    /// The index of the first marker at or after `number`, recorded now if there is none.
    fn cover(&self, state: &mut TimelineState, number: u64) -> Result<usize> {
        let index = state.markers.partition_point(|&(covered, _)| covered < number);
        if index == state.markers.len() {
            // An event gives an idle stream a hardware queue, as any work does.
            let record = |state: &mut TimelineState| self.record_event(state);
            let event =
                if state.is_submitting { record(state) } else { self.with_submit_lock(state, record) }?;
            state.markers.push_back((state.submitted, event));
        }
        Ok(index)
    }

    /// Marks the end of the queue now, so that work queued later does not delay the answer for it.
    pub(crate) fn mark(&self, state: &mut TimelineState) -> Result<()> {
        if state.markers.len() >= MARKERS_BEFORE_POLLING {
            self.poll(state, state.markers[MARKERS_BEFORE_POLLING - 8].0)?;
        }
        if !self.is_known_done(state.submitted) {
            self.cover(state, state.submitted)?;
        }
        Ok(())
    }

    /// Holds `follower` until `number` has passed.
    pub(crate) fn precede(&self, number: u64, follower: RawStream) -> Result<()> {
        let mut state = self.state.lock();
        if self.is_known_done(number) {
            self.acquire();
            return Ok(());
        }
        let index = self.cover(&mut state, number)?;
        let _submitting = self.activity.lock_submission();
        // SAFETY: the marker is live, and the caller is queueing on `follower`.
        unsafe { self.platform.backend().wait_event(follower, state.markers[index].1) }
    }

    /// Records an untimed event, which goes back through [`recycle`](Self::recycle).
    pub(crate) fn record_event(&self, state: &mut TimelineState) -> Result<RawEvent> {
        if state.given_back {
            return Err(Error::new(ErrorKind::InvalidState, "the borrowed stream was given back"));
        }
        let backend = self.platform.backend();
        let event = match state.spare_events.pop() {
            Some(event) => event,
            None => backend.create_event(self.raw.device, false)?,
        };
        // SAFETY: only an open timeline has work that is not known to be done, so its stream is live.
        unsafe { backend.record_event(event, self.raw) }.inspect_err(|_| state.spare_events.push(event))?;
        Ok(event)
    }

    pub(crate) fn recycle(&self, event: RawEvent) {
        match self.state.try_lock() {
            Some(mut state) if !state.closed && state.spare_events.len() < MARKERS_BEFORE_POLLING => {
                state.spare_events.push(event);
            }
            _ => self.destroy_event(event),
        }
    }

    /// Destroys an event that its owner has given up.
    pub(crate) fn destroy_event(&self, event: RawEvent) {
        // SAFETY: the owner does not use it again.
        log_failure(unsafe { self.platform.backend().destroy_event(event) });
    }

    /// Starts or ends this stream's part in a capture. Earlier work must have been [marked](Self::mark).
    pub(crate) fn set_recording(&self, state: &mut TimelineState, recording: Option<Arc<Recording>>) {
        self.capturing.store(recording.is_some(), Ordering::Release);
        state.recording = recording;
    }

    #[inline]
    pub(crate) fn is_capturing(&self) -> bool {
        self.capturing.load(Ordering::Acquire)
    }

    /// Notes that the work `number`, which this thread is queueing, may wait for a peer or the host.
    pub(crate) fn note_waiting(&self, number: u64) {
        self.last_waiter.store(this_thread(), Ordering::Relaxed);
        self.last_waiting.store(number, Ordering::Release);
    }

    pub(crate) fn may_be_waiting(&self) -> bool {
        !self.is_known_done(self.last_waiting.load(Ordering::Acquire))
    }

    /// Whether a driver call that waits for this stream is sure to return.
    pub(crate) fn is_quiet(&self) -> bool {
        self.is_done(self.last_waiting.load(Ordering::Acquire))
    }

    /// Gives the events back, once all work is done and no more can come.
    pub(crate) fn close(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        self.completed.store(u64::MAX, Ordering::Release);
        let TimelineState { markers, spare_events, .. } = &mut *state;
        for event in markers.drain(..).map(|(_, event)| event).chain(spare_events.drain(..)) {
            self.destroy_event(event);
        }
        drop(state);
        self.error_states.close();
    }
}

/// Tells the calling thread from the others that are alive.
pub(crate) fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}
