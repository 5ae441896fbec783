//! A stream: making one, queueing on it and waiting for it.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use symgpu_base::error::{Error, ErrorKind, Result, log_failure};

use crate::device::Device;
use crate::platform::{DEFAULT_TIMEOUT, Platform};
use crate::raw::{Backend, Priority, RawStream};
use crate::stream::callback::CallbackFlag;
use crate::submit::Usage;
use crate::timeline::{Timeline, Uses};

/// A queue of work on one device, which runs in order and later.
///
/// Clones are the same stream. Dropping the last one does not wait, and the queued work still runs.
///
/// ```
/// # symgpu_mock::Mock::new().run_platform(|platform| {
/// # let device = platform.device(0)?;
/// let stream = device.stream()?;
/// let from = stream.upload(&[1, 2, 3])?;
/// let mut to = stream.alloc(3)?;
/// stream.copy(&mut to, &from)?;
/// assert_eq!(stream.download(&to)?, [1, 2, 3]); // A download waits for the work before it.
/// # Ok(()) }).unwrap();
/// ```
#[derive(Clone, derive_more::Debug)]
#[debug("stream {:#x} of {:?}", self.timeline().raw.id, self.device)]
pub struct Stream {
    pub(crate) device: Device,
    pub(crate) queue: Arc<Queue>,
}

pub(crate) struct Queue {
    timeline: Arc<Timeline>,
    callback_flag: Mutex<Option<Arc<CallbackFlag>>>,
    /// The owner of a borrowed stream.
    owner: Option<Box<dyn Any + Send + Sync>>,
}

/// How to make a stream. See [`Device::stream_with`].
#[derive(Clone, Debug)]
pub struct StreamOptions {
    priority: Priority,
    timeout: Duration,
    label: Option<String>,
}

impl Default for StreamOptions {
    fn default() -> Self {
        Self { priority: Priority::Normal, timeout: DEFAULT_TIMEOUT, label: None }
    }
}

impl StreamOptions {
    /// Normal priority, and [`DEFAULT_TIMEOUT`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the priority.
    #[must_use]
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// Sets how long the host waits for the stream and its events. A team's work gets the team's time too.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Names the stream in the mock's reports.
    #[must_use]
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.label = Some(label.into());
        self
    }
}

impl Device {
    /// Creates a stream.
    #[track_caller]
    pub fn stream(&self) -> Result<Stream> {
        self.stream_with(StreamOptions::new())
    }

    /// Creates a stream with options.
    #[track_caller]
    pub fn stream_with(&self, options: StreamOptions) -> Result<Stream> {
        let platform = self.platform();
        platform.call("Device::stream", || {
            platform.maintain(self.ordinal())?;
            let raw = platform.backend().create_stream(self.ordinal(), options.priority)?;
            Ok(Stream::owning(self, raw, &options))
        })
    }
}

impl Stream {
    /// Takes over a raw stream of `device`, and destroys it in the end.
    pub(crate) fn owning(device: &Device, raw: RawStream, options: &StreamOptions) -> Self {
        if let Some(label) = &options.label {
            device.platform().inspect(|inspector| inspector.label_stream(raw, label));
        }
        Self::new(device, raw, options.timeout, None)
    }

    /// Uses another library's stream, and drops `owner` in the end.
    pub(crate) fn borrowing(
        device: &Device,
        raw: RawStream,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Result<Self> {
        let stream = Self::new(device, raw, DEFAULT_TIMEOUT, Some(owner));
        stream.timeline().expose().map(|()| stream)
    }

    fn new(
        device: &Device,
        raw: RawStream,
        timeout: Duration,
        owner: Option<Box<dyn Any + Send + Sync>>,
    ) -> Self {
        let timeline = Timeline::new(device.platform(), raw, timeout);
        Self {
            device: device.clone(),
            queue: Arc::new(Queue { timeline, callback_flag: Mutex::default(), owner }),
        }
    }

    /// The device that runs it.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The platform of that device.
    #[inline]
    pub fn platform(&self) -> &Platform {
        self.device.platform()
    }

    /// Whether work queued now would go into a graph, ours or another library's.
    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.timeline().is_capturing() || self.timeline().is_in_foreign_capture().unwrap_or(false)
    }

    /// Waits for all work queued so far, and returns the failure of any team that it depends on.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.platform().call("Stream::synchronize", || {
            self.refuse_capture()?;
            self.record()?.synchronize()
        })
    }

    /// Queues work through the raw traits or a vendor's library, and keeps what `usage` names alive for it.
    ///
    /// `enqueue` runs with the stream locked. It must not call the safe API, and the handle is good only
    /// inside it.
    #[track_caller]
    #[inline]
    pub fn submit<R>(
        &self,
        operation: &'static str,
        usage: &Usage<'_>,
        enqueue: impl FnOnce(&dyn Backend, RawStream) -> Result<R>,
    ) -> Result<R> {
        self.platform().call(operation, || self.enqueue(usage, enqueue))
    }

    /// [`submit`](Self::submit), for a caller that is already inside [`Platform::call`].
    #[inline]
    pub(crate) fn enqueue<R>(
        &self,
        usage: &Usage<'_>,
        enqueue: impl FnOnce(&dyn Backend, RawStream) -> Result<R>,
    ) -> Result<R> {
        let timeline = self.timeline();
        timeline.submit(usage, |_| enqueue(timeline.platform.backend(), timeline.raw))
    }

    /// Keeps what `usage` names for work that is already queued, after a failure has refused the usual note.
    pub(crate) fn keep_for_queued(&self, usage: &Usage<'_>) {
        log_failure(self.enqueue(&usage.lifetimes_only(), |_, _| Ok(())));
    }

    /// Refuses what [`enqueue`](Self::enqueue) would, for work in several steps that must not stop halfway.
    pub(crate) fn check_usage(&self, usage: &Usage<'_>) -> Result<()> {
        usage.validate(self.timeline()).map(drop)
    }

    #[inline]
    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        &self.queue.timeline
    }

    pub(crate) fn callback_flag_slot(&self) -> &Mutex<Option<Arc<CallbackFlag>>> {
        &self.queue.callback_flag
    }

    /// Refuses a call that a graph cannot hold, before the driver sees it and spoils the capture.
    pub(crate) fn refuse_capture(&self) -> Result<()> {
        if self.is_capturing() { Err(during_capture()) } else { Ok(()) }
    }
}

pub(crate) fn during_capture() -> Error {
    Error::new(
        ErrorKind::InvalidState,
        "this cannot be captured in a graph; do it before or after the capture",
    )
}

impl Drop for Queue {
    fn drop(&mut self) {
        let (timeline, owner) = (self.timeline.clone(), self.owner.take());
        let mut state = self.timeline.state.lock();
        state.given_back = owner.is_some();
        let work = Uses::of(&timeline, state.submitted);
        drop(state);
        self.timeline.platform.after(work, move || {
            timeline.close();
            if owner.is_none() {
                // SAFETY: its work is done, and a closed timeline no longer uses the handle.
                log_failure(unsafe { timeline.platform.backend().destroy_stream(timeline.raw) });
            }
        });
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.queue, &other.queue)
    }
}

impl Eq for Stream {}
