//! Native streams and events.

use std::any::Any;

use symgpu_base::error::{Error, ErrorKind, Result};

use crate::device::Device;
use crate::raw::{RawEvent, RawStream};
use crate::stream::queue::Stream;
use crate::submit::{Argument, Arguments, Usage};

impl Device {
    /// Queues work on another library's stream, which symgpu never destroys. `owner` is dropped after that work.
    ///
    /// While that library captures the stream, our work goes into its graph, which keeps what the work uses.
    ///
    /// # Safety
    ///
    /// `native` is a stream of this device that lives as long as `owner`, or as the result and its clones. Its
    /// captures begin and end between our calls on it.
    #[track_caller]
    pub unsafe fn borrow_stream(&self, native: u64, owner: impl Any + Send + Sync) -> Result<Stream> {
        self.platform().call("Device::borrow_stream", || {
            // SAFETY: the caller's promise.
            let raw = unsafe { self.platform().backend().adopt_stream(self.ordinal(), native) }?;
            Stream::borrowing(self, raw, Box::new(owner))
        })
    }
}

impl Stream {
    /// The driver's handle, which is good while this stream lives. Another library may queue on it and capture it.
    ///
    /// From then on each call on this stream costs a little more, as it looks for such a capture.
    #[track_caller]
    pub fn native(&self) -> Result<u64> {
        self.platform().call("Stream::native", || self.timeline().expose().map(|()| self.timeline().raw.id))
    }

    /// Lets `body` queue another library's work on the [native](Self::native) stream.
    ///
    /// The memory of `uses` lives until that work is done, or as long as the graph that captures it.
    #[track_caller]
    pub fn with_native<R>(&self, uses: &[&dyn Argument], body: impl FnOnce(u64) -> R) -> Result<R> {
        self.with_native_arguments(uses, |native, _| body(native))
    }

    /// As [`with_native`](Self::with_native), for a kernel that `body` launches itself, as with `<<<>>>`.
    ///
    /// `body` also gets the bytes of each parameter, as [`launch`](Self::launch) would pass them. They may be
    /// unaligned, and are valid only for the work that `body` queues on this stream. A team's failure reaches
    /// whoever waits for that work. The list is empty if the parameters pass the 4 KiB that a kernel takes.
    #[track_caller]
    pub fn with_native_arguments<R>(
        &self,
        uses: &[&dyn Argument],
        body: impl FnOnce(u64, &[&[u8]]) -> R,
    ) -> Result<R> {
        let mut gathered = Arguments::default();
        self.platform().call("Stream::with_native", || {
            uses.iter().try_for_each(|used| used.append_to(&mut gathered))?;
            self.timeline().expose()?;
            self.note(gathered.usage())
        })?;
        let (usage, parameters) = gathered.usage_and_parameters();
        // The stream is not locked meanwhile, so `body` may use it.
        let note = || self.note(usage).inspect_err(|_| self.keep_for_queued(usage));
        let after = || self.platform().call("Stream::with_native", note);
        finally(|| Ok(body(self.timeline().raw.id, &parameters)), after)
    }

    /// Holds this stream's later work until another library's event is reached.
    ///
    /// # Safety
    ///
    /// `native` is a live event of this driver.
    #[track_caller]
    pub unsafe fn wait_native_event(&self, native: u64) -> Result<()> {
        let event = RawEvent { device: self.device().ordinal(), id: native };
        // SAFETY: the caller's promise.
        self.platform().call("Stream::wait_native_event", || unsafe { self.timeline().wait_foreign(event) })
    }

    /// Records another library's event at the end of this stream.
    ///
    /// # Safety
    ///
    /// `native` is a live event of this stream's device.
    #[track_caller]
    pub unsafe fn record_native_event(&self, native: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.submit("Stream::record_native_event", &Usage::new(), |backend, stream| unsafe {
            backend.record_event(RawEvent { device: stream.device, id: native }, stream)
        })
    }

    /// Holds this stream's later work until all that is queued on another library's stream is done.
    ///
    /// # Safety
    ///
    /// On this thread, `native` is a live stream of this stream's device.
    #[track_caller]
    pub unsafe fn follow_native(&self, native: u64) -> Result<()> {
        self.platform().call("Stream::follow_native", || {
            let Some(leader) = self.other(native) else { return Ok(()) };
            let (backend, timeline) = (self.platform().backend(), self.timeline());
            // SAFETY: the caller vouches for the stream, and the event is ours.
            unsafe {
                if self.is_capturing() && !backend.is_capturing(leader)? {
                    return Err(across_a_capture());
                }
                let event = backend.create_event(leader.device, false)?;
                let waited = backend.record_event(event, leader).and_then(|()| timeline.wait_foreign(event));
                timeline.destroy_event(event);
                waited
            }
        })
    }

    /// Holds the later work of another library's stream until all that is queued on this one is done.
    ///
    /// # Safety
    ///
    /// On this thread, `native` is a live stream of this stream's device.
    #[track_caller]
    pub unsafe fn precede_native(&self, native: u64) -> Result<()> {
        self.platform().call("Stream::precede_native", || {
            let Some(follower) = self.other(native) else { return Ok(()) };
            let backend = self.platform().backend();
            // SAFETY: the caller vouches for the stream, and the event lives through the call.
            unsafe {
                if !self.is_capturing() && backend.is_capturing(follower)? {
                    return Err(across_a_capture());
                }
                let event = self.record()?;
                backend.wait_event(follower, RawEvent { device: follower.device, id: event.native() })
            }
        })
    }

    /// Counts the work that another library has queued so far as using `usage`.
    pub(crate) fn note(&self, usage: &Usage<'_>) -> Result<()> {
        self.enqueue(usage, |_, _| Ok(()))
    }

    fn other(&self, native: u64) -> Option<RawStream> {
        let own = self.timeline().raw;
        (native != own.id).then_some(RawStream { id: native, ..own })
    }
}

fn across_a_capture() -> Error {
    let cause = "a capturing stream cannot wait for one outside its capture; order them before the capture";
    Error::new(ErrorKind::InvalidState, cause)
}

/// Runs `body`, and then `after` even if it panics. The first error is the one returned.
pub(crate) fn finally<R>(body: impl FnOnce() -> Result<R>, after: impl Fn() -> Result<()>) -> Result<R> {
    let _on_panic = scopeguard::guard_on_unwind((), |()| drop(after()));
    let result = body();
    let ended = after();
    result.and_then(|value| ended.map(|()| value))
}
