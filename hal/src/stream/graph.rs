//! Capturing work once and replaying it.

use std::sync::Arc;

use symgpu_base::error::{Error, ErrorKind, Result};
use symgpu_base::lock::{GRAPH, RankedMutex};

use crate::allocator::Allocation;
use crate::lifetime::{Held, Place, Resource};
use crate::platform::Platform;
use crate::raw::{Backend, RawEvent, RawGraph, Release};
use crate::stream::queue::{Stream, during_capture};
use crate::submit::{Kept, Usage};
use crate::timeline::{Recorded, Recording, require_awake};

/// Captured work. It keeps all the memory that the work uses, and its launches never overlap.
///
/// ```
/// # symgpu_mock::Mock::new().run_platform(|platform| {
/// # let stream = platform.device(0)?.stream()?;
/// let (mut input, mut output) = (stream.alloc(2)?, stream.alloc(2)?);
/// let graph = stream.capture(|stream| stream.copy(&mut output, &input))?;
/// for round in 0..3 {
///     stream.fill(&mut input, round)?;
///     stream.replay(&graph)?;
///     assert_eq!(stream.download(&output)?, [round; 2]);
/// }
/// # Ok(()) }).unwrap();
/// ```
#[derive(derive_more::Debug)]
#[debug("Graph {{ .. }}")]
#[must_use = "captured work runs only when it is replayed"]
pub struct Graph(Held<Instance>);

struct Instance {
    platform: Platform,
    /// Drivers do not let two threads launch one graph at once.
    raw: RankedMutex<RawGraph, GRAPH>,
    recorded: Recorded,
    /// Each launch is noted on these, so that the host's next access learns of its failure.
    pinned: Vec<Arc<Allocation>>,
}

/// Ends the capture however its scope is left.
struct Scope<'a> {
    stream: &'a Stream,
    recording: Option<Arc<Recording>>,
}

impl Stream {
    /// Records the work that `body` queues, without running it. [`replay`](Self::replay) runs it.
    ///
    /// Another stream joins the capture by waiting for an event recorded in it, and this stream must wait for
    /// that one in turn before `body` returns. If `body` fails or panics, the streams stay usable.
    #[track_caller]
    pub fn capture(&self, body: impl FnOnce(&Stream) -> Result<()>) -> Result<Graph> {
        let recording = self.platform().call("Stream::capture", || {
            let timeline = self.timeline();
            self.refuse_capture()?;
            self.platform().maintain(timeline.raw.device)?;
            let _not_quiet = timeline.activity.start_waiting_work();
            let mut state = timeline.state.lock();
            if self.is_capturing() {
                return Err(during_capture());
            }
            timeline.mark(&mut state)?;
            // SAFETY: `self` keeps the stream.
            unsafe { self.platform().backend().begin_capture(timeline.raw) }?;
            let recording = Arc::new(Recording::default());
            recording.admit(timeline, self.clone());
            timeline.set_recording(&mut state, Some(recording.clone()));
            Ok(recording)
        })?;
        let mut scope = Scope { stream: self, recording: Some(recording.clone()) };
        body(self)?;
        scope.recording = None;
        self.platform().call("Stream::capture", || self.end_capture(&recording))
    }

    fn end_capture(&self, recording: &Recording) -> Result<Graph> {
        let _span = tracing::debug_span!("build a graph").entered();
        let platform = self.platform();
        let (raw, recorded) = recording.finish(|| {
            // The backend may queue the graph's upload.
            let _submitting = self.timeline().activity.lock_submission();
            // SAFETY: `self` keeps the stream.
            unsafe { platform.backend().end_capture(self.timeline().raw) }
        });
        let buffers = recorded.kept.values().filter_map(|kept| kept.clone().downcast::<Allocation>().ok());
        let pinned = buffers.filter(|buffer| buffer.place == Place::Pinned).collect();
        let instance = Instance { platform: platform.clone(), raw: RankedMutex::new(raw?), recorded, pinned };
        Ok(Graph(Held::new(platform, instance)))
    }

    /// Waits for `event`, which was recorded in `recording`.
    pub(crate) fn join_capture(&self, recording: &Arc<Recording>, event: RawEvent) -> Result<()> {
        let refuse = |cause| Err(Error::new(ErrorKind::InvalidState, cause));
        let timeline = self.timeline();
        let mut state = timeline.state.lock();
        match state.recording() {
            Some(own) if Arc::ptr_eq(own, recording) => {}
            Some(_) => return refuse("the event belongs to another capture; record one in this capture"),
            None if self.is_capturing() => return refuse("another library is capturing this stream"),
            None if event.device != timeline.raw.device => {
                return refuse("a capture cannot span devices; capture a graph on each");
            }
            None => {
                timeline.mark(&mut state)?;
                if !recording.admit(timeline, self.clone()) {
                    return refuse(
                        "the event belongs to a capture that has ended; record one after the launch",
                    );
                }
                timeline.set_recording(&mut state, Some(recording.clone()));
            }
        }
        // SAFETY: the caller borrows both for the call.
        unsafe { self.platform().backend().wait_event(timeline.raw, event) }
    }

    /// Queues the work of a graph that was captured on this device.
    #[track_caller]
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        self.platform().call("Stream::replay", || {
            self.refuse_capture()?;
            self.platform().require_same(&graph.0.platform)?;
            let raw = graph.0.raw.lock();
            if raw.device != self.device().ordinal() {
                let cause =
                    format!("the graph was captured on device {}; replay it on a stream there", raw.device);
                return Err(Error::invalid(cause));
            }
            require_awake(self.platform(), |segments| {
                let mut buffers =
                    graph.0.recorded.kept.values().filter_map(|kept| kept.downcast_ref::<Allocation>());
                buffers.any(|buffer| buffer.lies_in(segments))
            })?;
            let mut usage = Usage::new();
            graph.0.recorded.add_to(usage.keep(&graph.0));
            usage.kept.extend(graph.0.pinned.iter().map(Kept::of));
            // SAFETY: `usage` keeps the graph, which keeps what its work uses.
            self.enqueue(&usage, |backend, stream| unsafe { backend.launch_graph(stream, *raw) })
        })
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        if let Some(recording) = self.recording.take() {
            // The body's own error or panic is the one to report.
            let _ = self.stream.end_capture(&recording);
        }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let raw = *self.raw.get_mut();
        // SAFETY: `Held` drops this once the launches are done.
        let destroy = move |backend: &dyn Backend| unsafe { backend.destroy_graph(raw) };
        self.platform.release(Release::Graph, raw.device, destroy);
    }
}
