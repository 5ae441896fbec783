//! The proxy thread of a device, which polls the request rings of all its `DmaQueues`.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use symgpu_hal::internal::{Doorbell, PlatformInternals, stop_if_exiting};
use symgpu_hal::raw::{Host, Role, Wait};
use symgpu_hal::{Device, Result};

use crate::dma::proxy::RingReader;

/// After a launch or a request the thread polls for `SPIN`. Then it sleeps for ever longer, up to `LONGEST_SLEEP`.
const SPIN: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);
/// How long it sleeps while no launch has a table as an argument. It still polls, as a kernel may read one from memory.
const IDLE_SLEEP: Duration = Duration::from_millis(50);

/// Empty once its table is gone.
pub(crate) type SharedReader = Arc<Mutex<Option<RingReader>>>;

/// One thread serves all readers, and ends with the last. Several threads would each find the driver's cache cold, which
/// adds a third to the time of a put.
#[derive(Default)]
struct Server(Mutex<Clients>);

#[derive(Default)]
struct Clients {
    readers: Vec<SharedReader>,
    /// Weak: the doorbell holds streams, so a strong reference from the device would make a cycle.
    doorbell: Weak<Doorbell>,
}

/// Has `reader` run until it is emptied, and returns what its kernels' launches must ring.
pub(crate) fn serve(device: &Device, reader: SharedReader) -> Result<Option<Arc<Doorbell>>> {
    let platform = device.platform().clone();
    // To a checker, a shared thread would order one rank's work against another's, and so hide their races.
    let is_simulated = platform.inspector().is_some() || platform.host().takes_turns();
    let server = if is_simulated { Arc::default() } else { device.extension::<Server>() };
    let mut clients = server.0.lock();
    if clients.readers.is_empty() {
        let (server, doorbell) = (server.clone(), (!is_simulated).then(Arc::default));
        clients.doorbell = doorbell.as_ref().map(Arc::downgrade).unwrap_or_default();
        let run = move || {
            while server.run_batches() {
                server.await_work(platform.host(), doorbell.as_deref());
            }
        };
        device.platform().host().spawn(Role::Service("DMA proxy"), Box::new(run))?;
    }
    clients.readers.push(reader);
    Ok(clients.doorbell.upgrade())
}

impl Server {
    /// Returns whether any reader is left.
    fn run_batches(&self) -> bool {
        let readers = &mut self.0.lock().readers;
        readers.retain(|reader| {
            reader.try_lock().is_none_or(|mut reader| reader.as_mut().map(RingReader::run_batch).is_some())
        });
        !readers.is_empty()
    }

    /// Returns once there is work, or a launch that may soon bring some.
    fn await_work(&self, host: &dyn Host, doorbell: Option<&Doorbell>) {
        let idle = Wait::idle(&"a kernel's DMA request", LONGEST_SLEEP).spinning(SPIN);
        let Some(doorbell) = doorbell else {
            host.wait(idle, &mut || self.has_work());
            return;
        };
        doorbell.reset();
        let start = host.now();
        if host.wait(idle.until(start + SPIN), &mut || self.has_work()) {
            return;
        }
        loop {
            // Asked first, as a kernel that has ended may have left a request.
            let sleep = if doorbell.has_callers() {
                ((host.now() - start) / 16).min(LONGEST_SLEEP)
            } else {
                IDLE_SLEEP
            };
            if self.has_work() || doorbell.sleep(sleep) {
                return;
            }
            stop_if_exiting();
            if self.has_work() {
                return;
            }
        }
    }

    /// A reader that is locked is being run by a thread that flushes.
    fn has_work(&self) -> bool {
        let readers = &self.0.lock().readers;
        readers
            .iter()
            .filter_map(|reader| reader.try_lock())
            .any(|reader| reader.as_ref().is_none_or(RingReader::has_request))
    }
}
