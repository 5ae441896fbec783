//! Events.

use std::time::Duration;

use cudarc::driver::sys::CUevent_flags::{CU_EVENT_DEFAULT, CU_EVENT_DISABLE_TIMING};
use symgpu_driver::{milliseconds, written};
use symgpu_hal::Result;
use symgpu_hal::raw::{Events, Ordinal, RawEvent, RawStream};

use crate::Cuda;
use crate::status::NOT_READY;

// SAFETY: a query reports `true` only on the driver's word.
unsafe impl Events for Cuda {
    fn create_event(&self, device: Ordinal, timed: bool) -> Result<RawEvent> {
        let _current = self.enter(device)?;
        let flags = if timed { CU_EVENT_DEFAULT } else { CU_EVENT_DISABLE_TIMING };
        // SAFETY: the call only writes its result.
        let event = written(|event| unsafe { self.api.cuEventCreate(event, flags as u32) })?;
        Ok(RawEvent { device, id: event as u64 })
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        let _current = self.enter(event.device)?;
        // SAFETY: the caller gives the event up.
        unsafe { self.api.cuEventDestroy_v2(event.id as _) }
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        let _current = self.enter(stream.device)?;
        // SAFETY: both handles are live.
        unsafe { self.api.cuEventRecord(event.id as _, stream.id as _) }
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        let _current = self.enter(stream.device)?;
        // SAFETY: both handles are live.
        unsafe { self.api.cuStreamWaitEvent(stream.id as _, event.id as _, 0) }
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
        let _current = self.enter_relaxed(event.device)?;
        // SAFETY: the handle is live.
        match unsafe { (self.api.cuEventQuery)(event.id as _) } {
            0 => Ok(true),
            NOT_READY => Ok(false),
            status => Err(self.api.failure("cuEventQuery", status)),
        }
    }

    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
        let _current = self.enter_relaxed(start.device)?;
        // SAFETY: both handles are live.
        written(|time| unsafe { self.api.cuEventElapsedTime(time, start.id as _, end.id as _) })
            .map(milliseconds)
    }
}
