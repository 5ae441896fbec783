//! Loading libraries' kernels before any rank can wait.

use symgpu_hal::{Device, Result};

/// A function that runs on each rank's device while a team forms. A library registers it with `inventory::submit!`.
///
/// Loading a module waits for running kernels. If one of those waits for the work that needed the module, neither
/// ends. So kernels that have no set-up call of their own are loaded here.
#[derive(Debug)]
pub struct Preload(fn(&Device) -> Result<()>);

inventory::collect!(Preload);

impl Preload {
    /// `load` runs for every team, so it should be quick when it has nothing left to do.
    pub const fn new(load: fn(&Device) -> Result<()>) -> Self {
        Self(load)
    }

    /// A failure is left for the call that needs the kernels: a team without them still has a heap.
    pub(crate) fn run_all(device: &Device) {
        for error in inventory::iter::<Self>.into_iter().filter_map(|preload| preload.0(device).err()) {
            tracing::debug!(%error, "kernels could not be loaded ahead");
        }
    }
}
