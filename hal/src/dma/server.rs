//! The host thread that watches the rings of a card's tables.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::proxy::Pump;
use crate::raw::{Role, Wait};
use crate::{Device, Result};

/// After a request the thread polls for `SPIN`. Then it sleeps for ever longer, up to `NAP`.
const SPIN: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_micros(1700);

/// Empty once its table is gone.
pub(super) type SharedPump = Arc<Mutex<Option<Pump>>>;

/// A thread runs while there are pumps. Several that took turns in the driver would each find its cache cold, which
/// adds a third to the time of a put.
#[derive(Default)]
struct Server(Mutex<Vec<SharedPump>>);

/// Has `pump` run until it is emptied.
pub(super) fn serve(device: &Device, pump: SharedPump) -> Result<()> {
    let platform = device.platform().clone();
    // To a checker, a shared thread would order one rank's work against another's, and so hide their races.
    let server = if platform.inspector().is_some() { Arc::default() } else { device.extension::<Server>() };
    let mut pumps = server.0.lock();
    if pumps.is_empty() {
        let server = server.clone();
        let run = move || {
            let idle = Wait::idle(&"a kernel's DMA request", NAP).spinning(SPIN);
            while server.run_batches() {
                platform.host().wait(idle, &mut || server.has_work());
            }
        };
        device.platform().host().spawn(Role::Service("DMA proxy"), Box::new(run))?;
    }
    pumps.push(pump);
    Ok(())
}

impl Server {
    /// Returns whether any pump is left.
    fn run_batches(&self) -> bool {
        let mut pumps = self.0.lock();
        pumps.retain(|pump| {
            pump.try_lock().is_none_or(|mut pump| pump.as_mut().map(Pump::run_batch).is_some())
        });
        !pumps.is_empty()
    }

    /// A pump that is locked is being run by a thread that flushes.
    fn has_work(&self) -> bool {
        let pumps = self.0.lock();
        pumps
            .iter()
            .filter_map(|pump| pump.try_lock())
            .any(|pump| pump.as_ref().is_none_or(Pump::has_request))
    }
}
