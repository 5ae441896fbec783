//! Flaws in events and the waits for them.

use crate::flaw::*;

flaws! {
    EventsFireEarly caught by "event.1", "stream.5", "memory.9", "memory.11" {
        unsafe fn query_event(&self, _: RawEvent) -> Result<bool> {
            Ok(true)
        }
    }

    EventsFireWhenAskedAgain(HashSet<RawEvent>) caught by "event.1" {
        unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
            Ok(self.inner().query_event(event)? || !self.state.lock().insert(event))
        }
    }

    QueriesResetTheEvent(HashSet<RawEvent>) caught by "event.1" {
        unsafe fn record_event(&self, event: RawEvent, on: RawStream) -> Result<()> {
            self.state.lock().remove(&event);
            self.inner().record_event(event, on)
        }

        unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
            Ok(self.inner().query_event(event)? && self.state.lock().insert(event))
        }
    }

    EventsCoverLaterWork(HashMap<RawStream, Vec<RawEvent>>) caught by "event::later_work_does_not_delay_an_event" {
        unsafe fn record_event(&self, event: RawEvent, on: RawStream) -> Result<()> {
            self.state.lock().entry(on).or_default().push(event);
            self.inner().record_event(event, on)
        }

        unsafe fn word_ops(&self, on: RawStream, ops: &[WordOp]) -> Result<()> {
            self.inner().word_ops(on, ops)?;
            let earlier = self.state.lock().remove(&on).unwrap_or_default();
            earlier.into_iter().try_for_each(|event| self.inner().record_event(event, on))
        }
    }

    WaitsAreDropped caught by "event.2", "program.1", "program.2" {
        unsafe fn wait_event(&self, _: RawStream, _: RawEvent) -> Result<()> {
            Ok(())
        }
    }

    OneWaitInTwentyIsDropped(usize) caught by "program.1" {
        unsafe fn wait_event(&self, on: RawStream, event: RawEvent) -> Result<()> {
            *self.state.lock() += 1;
            if self.state.lock().is_multiple_of(20) { Ok(()) } else { self.inner().wait_event(on, event) }
        }
    }

    WaitsAcrossDevicesAreDropped caught by "event.2" {
        unsafe fn wait_event(&self, on: RawStream, event: RawEvent) -> Result<()> {
            if on.device == event.device { self.inner().wait_event(on, event) } else { Ok(()) }
        }
    }

    OnlyTheFirstWaiterWaits(HashSet<RawEvent>) caught by "event.2" {
        unsafe fn wait_event(&self, on: RawStream, event: RawEvent) -> Result<()> {
            if self.state.lock().insert(event) { self.inner().wait_event(on, event) } else { Ok(()) }
        }
    }

    /// It queues a wait with the stream's next copy, by when the event may mean something else.
    WaitsBindLate(HashMap<RawStream, RawEvent>) caught by "event::recording_again_does_not_prolong_a_wait" {
        unsafe fn wait_event(&self, on: RawStream, event: RawEvent) -> Result<()> {
            self.state.lock().insert(on, event);
            Ok(())
        }

        unsafe fn copy(&self, on: RawStream, to: Address, from: Address, bytes: usize, way: Direction) -> Result<()> {
            let pending = self.state.lock().remove(&on);
            pending.map_or(Ok(()), |event| self.inner().wait_event(on, event))?;
            self.inner().copy(on, to, from, bytes, way)
        }
    }

    OnlyTheFirstRecordingCounts(HashSet<RawEvent>) caught by "event.3" {
        unsafe fn record_event(&self, event: RawEvent, on: RawStream) -> Result<()> {
            if self.state.lock().insert(event) { self.inner().record_event(event, on) } else { Ok(()) }
        }
    }

    TimeHasTheWrongUnit caught by "event.5" {
        unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
            Ok(self.inner().elapsed(start, end)? / 1000)
        }
    }

    TimeHasNoDirection caught by "event.5" {
        unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
            Ok(self.inner().elapsed(start, end)?.max(self.inner().elapsed(end, start)?))
        }
    }
}
