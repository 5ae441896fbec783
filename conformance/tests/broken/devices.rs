//! Flaws in identities, threads, faults and the clock.

use std::thread::{self, ThreadId};

use symgpu_hal::raw::CopyEnd;

use crate::flaw::*;

flaws! {
    OneUuidForAll caught by "device.1" {
        fn device_info(&self, _: Ordinal) -> Result<DeviceInfo> {
            self.inner().device_info(0)
        }
    }

    /// As a driver is when nobody makes its context current.
    StreamsStayOnTheirThread(HashMap<RawStream, ThreadId>) caught by "device.3" {
        unsafe fn copy(&self, on: RawStream, to: Address, from: Address, bytes: usize, way: Direction) -> Result<()> {
            if *self.state.lock().entry(on).or_insert(thread::current().id()) != thread::current().id() {
                return Err(Error::new(ErrorKind::Driver, "invalid context"));
            }
            self.inner().copy(on, to, from, bytes, way)
        }
    }

    CopiesStayOnTheirDevice caught by "device.5", "topology.2" {
        unsafe fn copy_across_devices(&self, _: RawStream, _: CopyEnd, _: CopyEnd, _: usize) -> Result<()> {
            Ok(())
        }
    }

    FaultIsLost caught by "device.6" {
        unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
            self.inner().query_event(event).or(Ok(true))
        }

        unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
            self.inner().record_event(event, stream).or(Ok(()))
        }
    }

    FaultHasTheWrongKind caught by "device.6" {
        unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
            self.inner().query_event(event).map_err(|error| Error::new(ErrorKind::Driver, error.cause()))
        }
    }

    WaitsEndEarly caught by "device.7" {
        fn host(&self) -> &dyn Host {
            self
        }
    }
}

impl Host for WaitsEndEarly {
    fn now(&self) -> Duration {
        self.inner().host().now()
    }

    fn spawn(&self, role: Role, body: Box<dyn FnOnce() + Send>) -> Result<()> {
        self.inner().host().spawn(role, body)
    }

    fn wait(&self, mut wait: Wait<'_>, ready: &mut (dyn FnMut() -> bool + Send)) -> bool {
        wait.deadline = wait.deadline.map(|deadline| deadline - deadline.saturating_sub(self.now()) / 2);
        self.inner().host().wait(wait, ready)
    }
}
