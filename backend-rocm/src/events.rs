//! Events.
//!
//! `hipEventQuery` looks at the stream that an event was last recorded on. If that stream has since begun a
//! capture, ROCm 6 ruins the capture; if it has been destroyed, it reads freed memory. The time from an event
//! to itself gives the same answer without looking, so every event is a timed one and is queried that way.

use std::time::Duration;

use symgpu_driver::{milliseconds, written};
use symgpu_hal::Result;
use symgpu_hal::raw::{Events, Ordinal, RawEvent, RawStream};

use crate::Rocm;
use crate::status::{CAPTURE_ISOLATION, NOT_READY};

// SAFETY: a query reports `true` only on the runtime's word.
unsafe impl Events for Rocm {
    fn create_event(&self, device: Ordinal, _timed: bool) -> Result<RawEvent> {
        let _current = self.enter(device)?;
        // SAFETY: the call only writes its result.
        let event = written(|event| unsafe { self.api.hipEventCreate(event) })?;
        Ok(RawEvent { device, id: event as u64 })
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        let _current = self.enter(event.device)?;
        // SAFETY: the caller gives the event up.
        unsafe { self.api.hipEventDestroy(event.id as _) }
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        let _current = self.enter(stream.device)?;
        // SAFETY: both handles are live.
        unsafe { self.api.hipEventRecord(event.id as _, stream.id as _) }
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        let _current = self.enter(stream.device)?;
        self.unblocked_streams.note_may_wait(stream);
        // SAFETY: both handles are live.
        unsafe {
            match self.api.hipStreamWaitEvent(stream.id as _, event.id as _, 0) {
                // ROCm 6 refuses an event whose stream has since begun a capture, also once it is reached.
                Err(error)
                    if error.vendor_code() == Some(CAPTURE_ISOLATION) && self.query_event(event)? =>
                {
                    Ok(())
                }
                result => result,
            }
        }
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
        let _current = self.enter_relaxed(event.device)?;
        // SAFETY: the handle is live.
        match unsafe { (self.api.hipEventElapsedTime)(&mut 0.0, event.id as _, event.id as _) } {
            0 => {
                self.ipc_close_delay.note_work_done();
                Ok(true)
            }
            NOT_READY => {
                self.api.forget_last_error();
                Ok(false)
            }
            status => Err(self.api.failure("hipEventElapsedTime", status)),
        }
    }

    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
        let _current = self.enter_relaxed(start.device)?;
        // SAFETY: both handles are live.
        written(|time| unsafe { self.api.hipEventElapsedTime(time, start.id as _, end.id as _) })
            .map(milliseconds)
    }
}
