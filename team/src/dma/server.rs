//! The host thread that watches the rings of a GPU's tables.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use symgpu_hal::internal::{Doorbell, PlatformInternals, stop_if_exiting};
use symgpu_hal::raw::{Host, Role, Wait};
use symgpu_hal::{Device, Result};

use crate::dma::proxy::Pump;

/// After a launch or a request the thread polls for `SPIN`. Then it sleeps for ever longer, up to `NAP`.
const SPIN: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_millis(1);
/// Its sleep while no launch has a table. A kernel can still have found one in memory.
const DOZE: Duration = Duration::from_millis(50);

/// Empty once its table is gone.
pub(crate) type SharedPump = Arc<Mutex<Option<Pump>>>;

/// A thread runs while there are pumps. Several that took turns in the driver would each find its cache cold, which
/// adds a third to the time of a put.
#[derive(Default)]
struct Server(Mutex<Clients>);

#[derive(Default)]
struct Clients {
    pumps: Vec<SharedPump>,
    /// It knows streams, which a device must not keep.
    doorbell: Weak<Doorbell>,
}

/// Has `pump` run until it is emptied, and returns what its kernels' launches must ring.
pub(crate) fn serve(device: &Device, pump: SharedPump) -> Result<Option<Arc<Doorbell>>> {
    let platform = device.platform().clone();
    // To a checker, a shared thread would order one rank's work against another's, and so hide their races.
    let is_simulated = platform.inspector().is_some() || platform.host().takes_turns();
    let server = if is_simulated { Arc::default() } else { device.extension::<Server>() };
    let mut clients = server.0.lock();
    if clients.pumps.is_empty() {
        let (server, doorbell) = (server.clone(), (!is_simulated).then(Arc::default));
        clients.doorbell = doorbell.as_ref().map(Arc::downgrade).unwrap_or_default();
        let run = move || {
            while server.run_batches() {
                server.await_work(platform.host(), doorbell.as_deref());
            }
        };
        device.platform().host().spawn(Role::Service("DMA proxy"), Box::new(run))?;
    }
    clients.pumps.push(pump);
    Ok(clients.doorbell.upgrade())
}

impl Server {
    /// Returns whether any pump is left.
    fn run_batches(&self) -> bool {
        let pumps = &mut self.0.lock().pumps;
        pumps.retain(|pump| {
            pump.try_lock().is_none_or(|mut pump| pump.as_mut().map(Pump::run_batch).is_some())
        });
        !pumps.is_empty()
    }

    /// Returns once there is work, or a launch that may soon bring some.
    fn await_work(&self, host: &dyn Host, doorbell: Option<&Doorbell>) {
        let idle = Wait::idle(&"a kernel's DMA request", NAP).spinning(SPIN);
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
            let nap = if doorbell.has_callers() { ((host.now() - start) / 16).min(NAP) } else { DOZE };
            if self.has_work() || doorbell.sleep(nap) {
                return;
            }
            stop_if_exiting();
            if self.has_work() {
                return;
            }
        }
    }

    /// A pump that is locked is being run by a thread that flushes.
    fn has_work(&self) -> bool {
        let pumps = &self.0.lock().pumps;
        pumps
            .iter()
            .filter_map(|pump| pump.try_lock())
            .any(|pump| pump.as_ref().is_none_or(Pump::has_request))
    }
}
