//! The deferred-drop queue and the deferred-free queue.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use symgpu_base::deferred::{Deferred, DeferredQueue};
use symgpu_base::error::{Result, log_failure};

use crate::platform::Platform;
use crate::raw::{Address, Backend, Ordinal, Release, Wait};
use crate::timeline::{Activity, Use, Uses};

const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// An action that waits for the work that uses a resource.
pub(crate) struct DeferredDrop {
    uses: Uses,
    /// The use that it waits for now.
    awaited: Option<Use>,
    action: Box<dyn FnOnce() + Send>,
}

impl Deferred for DeferredDrop {
    type Context = Platform;

    fn position(&self) -> (usize, u64) {
        self.awaited.as_ref().map_or((0, 0), |(timeline, number)| (timeline.key, *number))
    }

    fn is_due(&self, _: &Platform) -> bool {
        self.awaited.as_ref().is_none_or(|(timeline, number)| timeline.is_done(*number))
    }

    fn run(mut self, _: &Platform) -> Option<Self> {
        self.awaited = self.uses.iter().find(|(timeline, number)| !timeline.is_done(*number)).cloned();
        if self.awaited.is_some() {
            return Some(self);
        }
        (self.action)();
        None
    }
}

/// A call that may wait for running kernels. It also blocks other threads' calls to the driver meanwhile.
pub(crate) struct DeferredFree {
    needs: Quiet,
    action: Box<DriverCall>,
}

type DriverCall = dyn FnOnce(&dyn Backend) -> Result<()> + Send;

/// Where no work may be waiting during a free.
#[derive(Clone, Copy)]
enum Quiet {
    Nowhere,
    /// Among the work on this device that we can see, which leaves out other libraries' graphs.
    Visibly(Ordinal),
    Device(Ordinal),
    /// Pinned memory and segments are mapped on every device.
    Everywhere,
}

impl DeferredFree {
    fn devices(&self, platform: &Platform) -> Vec<Arc<Activity>> {
        match self.needs {
            Quiet::Nowhere => Vec::new(),
            Quiet::Visibly(device) | Quiet::Device(device) => vec![platform.activity(device)],
            Quiet::Everywhere => platform.activities().to_vec(),
        }
    }
}

impl Deferred for DeferredFree {
    type Context = Platform;

    fn position(&self) -> (usize, u64) {
        let group = match self.needs {
            Quiet::Nowhere => 0,
            Quiet::Everywhere => 1,
            Quiet::Visibly(device) => 2 + 2 * device,
            Quiet::Device(device) => 3 + 2 * device,
        };
        (group, 0)
    }

    fn is_due(&self, platform: &Platform) -> bool {
        let is_quiet = if matches!(self.needs, Quiet::Visibly(_)) {
            Activity::is_quiet
        } else {
            Activity::is_surely_quiet
        };
        self.devices(platform).iter().all(|device| is_quiet(device))
    }

    fn run(self, platform: &Platform) -> Option<Self> {
        let devices = self.devices(platform);
        let alone: Option<Vec<_>> = devices.iter().map(|device| device.try_exclude_waiting_work()).collect();
        if alone.is_none() || !self.is_due(platform) {
            return Some(self);
        }
        log_failure((self.action)(platform.backend()));
        None
    }
}

impl Platform {
    pub(crate) fn drops(&self) -> Arc<DeferredQueue<DeferredDrop>> {
        self.extension(|| DeferredQueue::new("drops"))
    }

    pub(crate) fn frees(&self) -> Arc<DeferredQueue<DeferredFree>> {
        self.extension(|| DeferredQueue::new("frees"))
    }

    /// Runs `action`, which must not block, once `uses` are over: here if that is known, or else on a thread.
    pub(crate) fn after(&self, uses: Uses, action: impl FnOnce() + Send + 'static) {
        let awaited = uses.iter().find(|(timeline, number)| !timeline.is_known_done(*number)).cloned();
        match awaited {
            None => action(),
            awaited => self.drops().push(self, DeferredDrop { uses, awaited, action: Box::new(action) }),
        }
    }

    /// Runs `action`, which must not block, soon and elsewhere.
    pub(crate) fn on_another_thread(&self, action: impl FnOnce() + Send + 'static) {
        self.drops()
            .push(self, DeferredDrop { uses: Uses::default(), awaited: None, action: Box::new(action) });
    }

    /// Gives back to the driver something that no work uses: at once, or when it is quiet if the call may wait.
    pub(crate) fn release(
        &self,
        what: Release,
        device: Ordinal,
        action: impl FnOnce(&dyn Backend) -> Result<()> + Send + 'static,
    ) {
        if self.backend().release_waits(device, what) {
            let is_everywhere = matches!(what, Release::PinnedMemory | Release::Segment | Release::Multicast);
            let needs = if is_everywhere { Quiet::Everywhere } else { Quiet::Device(device) };
            self.frees().push(self, DeferredFree { needs, action: Box::new(action) });
        } else {
            log_failure(action(self.backend()));
        }
    }

    /// Drops, on another thread, the owner of another library's memory at `address`. That may free it.
    pub(crate) fn drop_owner(&self, device: Ordinal, address: Address, owner: Box<dyn Any + Send>) {
        let needs = match self.backend().release_waits(device, Release::BorrowedMemory(address)) {
            false => Quiet::Nowhere,
            true if self.activity(device).is_shared() => Quiet::Device(device),
            // A graph that is running waits for ranks on other devices, which this free does not hold up.
            true => Quiet::Visibly(device),
        };
        let action = move |_: &dyn Backend| {
            drop(owner);
            Ok(())
        };
        self.frees().push(self, DeferredFree { needs, action: Box::new(action) });
    }

    /// Finishes the drops whose work is done, so that the caller sees their effect.
    pub(crate) fn collect(&self) {
        let drops = self.drops();
        drops.run_due(self);
        if drops.is_running() {
            self.wait_briefly(Duration::from_secs(1), || !drops.is_running());
        }
    }

    pub(crate) fn has_released_all(&self) -> bool {
        // A drop can add a free, and a free can drop something more.
        self.drops().is_empty() && self.frees().is_empty() && self.drops().is_empty()
    }

    pub(crate) fn wait_briefly(&self, timeout: Duration, mut ready: impl FnMut() -> bool + Send) {
        let wait = Wait::idle(&"memory to be given back", POLL_INTERVAL).spinning(POLL_INTERVAL);
        self.host().wait(wait.until(self.now() + timeout), &mut ready);
    }
}
