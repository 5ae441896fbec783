//! What one piece of work uses.

use std::any::Any;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use bytemuck::Pod;
use smallvec::SmallVec;
use symgpu_base::error::{Error, ErrorKind, Result};

use crate::lifetime::{Held, Place, Resource};
use crate::platform::Platform;
use crate::raw::Ordinal;
use crate::timeline::{Doorbell, ErrorState, Serial, Timeline, UseLog, require_awake};
use crate::view::View;

/// A borrowed `Arc` of any resource, which is cloned only for a capture.
pub(crate) trait Keep: Sync {
    fn resource(&self) -> &dyn Resource;
    fn share(&self) -> Arc<dyn Any + Send + Sync>;
}

impl<R: Resource> Keep for Arc<R> {
    fn resource(&self) -> &dyn Resource {
        &**self
    }

    fn share(&self) -> Arc<dyn Any + Send + Sync> {
        self.clone()
    }
}

/// A resource, with what every call needs of it at hand, as virtual calls would show beside a launch.
#[derive(Clone)]
pub(crate) struct Kept<'a> {
    pub handle: &'a dyn Keep,
    platform: &'a Platform,
    /// `None` for memory that only its caller keeps.
    uses: Option<&'a UseLog>,
    place: Place,
}

impl<'a> Kept<'a> {
    #[inline]
    pub fn of<R: Resource>(handle: &'a Arc<R>) -> Self {
        Self { handle, platform: handle.platform(), uses: Some(handle.uses()), place: handle.place() }
    }

    #[inline]
    pub fn note(&self, timeline: &Arc<Timeline>, number: u64) {
        self.uses.inspect(|uses| uses.note(timeline, number, self.place == Place::Pinned));
    }
}

/// Set once another library's graph has captured some work. Until it is dropped, that graph counts as running.
pub type GraphClaim = OnceLock<Box<dyn Any + Send + Sync>>;

/// What one piece of work uses and depends on. See [`Stream::submit`](crate::Stream::submit).
#[derive(Default, derive_more::Debug)]
#[debug("Usage {{ .. }}")]
pub struct Usage<'a> {
    pub(crate) kept: SmallVec<[Kept<'a>; 8]>,
    pub(crate) error_states: SmallVec<[&'a Arc<dyn ErrorState>; 2]>,
    pub(crate) serials: SmallVec<[&'a Serial; 2]>,
    pub(crate) doorbell: Option<&'a Arc<Doorbell>>,
    pub(crate) waits: bool,
    /// If set, another library's graph keeps nothing of the work.
    pub(crate) graph_claim: Option<&'a GraphClaim>,
    /// Whether the work is queued already, and only its record is missing.
    pub(crate) is_queued: bool,
    crosses_devices: bool,
}

impl<'a> Usage<'a> {
    /// Work that uses nothing.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// The work reads or writes this memory, which is pinned or on the stream's device.
    #[inline]
    pub fn touch<T: Pod>(&mut self, view: View<'a, T>) -> &mut Self {
        if view.is_pinned() {
            view.allocation().may_be_written.store(true, Ordering::Relaxed);
        }
        self.read(view)
    }

    /// As [`touch`](Self::touch), for work that only reads.
    #[inline]
    pub(crate) fn read<T: Pod>(&mut self, view: View<'a, T>) -> &mut Self {
        let kept = Kept::of(view.allocation());
        self.kept.push(Kept { uses: kept.uses.filter(|_| !view.allocation().is_unowned()), ..kept });
        self
    }

    /// The work needs this value alive.
    #[inline]
    pub fn keep<T: Send + Sync>(&mut self, held: &'a Held<T>) -> &mut Self {
        self.kept.push(Kept::of(&held.0));
        self
    }

    /// The work's results are good only if `state` has not failed. Once it has, the work is refused.
    pub fn depend_on(&mut self, state: &'a Arc<dyn ErrorState>) -> &mut Self {
        self.error_states.push(state);
        self
    }

    /// The work may wait for a peer or for the host, so no driver call that waits for kernels is made until it is done.
    pub fn may_wait(&mut self) -> &mut Self {
        self.waits = true;
        self
    }

    /// The work runs after all earlier work that named `serial`.
    pub fn serialize(&mut self, serial: &'a Serial) -> &mut Self {
        if let Err(index) = self.serials.binary_search_by_key(&serial.key(), |named| named.key()) {
            self.serials.insert(index, serial);
        }
        self
    }

    /// The work needs the thread that sleeps on `doorbell`, of which a device has one.
    pub(crate) fn ring(&mut self, doorbell: Option<&'a Arc<Doorbell>>) -> &mut Self {
        self.doorbell = doorbell.or(self.doorbell);
        self
    }

    /// Another library's graph that captures the work keeps nothing, and sets `claim` instead.
    ///
    /// # Safety
    ///
    /// `claim` and all that the work uses outlive that graph's launches.
    pub unsafe fn outlive_graphs(&mut self, claim: &'a GraphClaim) {
        self.graph_claim = Some(claim);
    }

    /// The work is a copy, which can reach every device's memory.
    pub(crate) fn cross_devices(&mut self) -> &mut Self {
        self.crosses_devices = true;
        self
    }

    /// What must be on record for work that is already queued, which a failure can no longer refuse.
    pub(crate) fn lifetimes_only(&self) -> Self {
        Self { kept: self.kept.clone(), waits: self.waits, is_queued: true, ..Self::default() }
    }

    pub(crate) fn refuse_scoped(&self) -> Result<()> {
        if self.kept.iter().any(|kept| kept.handle.resource().is_scoped()) {
            let cause = "a graph cannot keep memory that is only lent; hand over its ownership instead";
            return Err(Error::new(ErrorKind::InvalidState, cause));
        }
        Ok(())
    }

    /// Refuses work that cannot run on `timeline`, and says whether it touches pinned memory.
    #[inline]
    pub(crate) fn validate(&self, timeline: &Timeline) -> Result<bool> {
        let mut pinned = false;
        for kept in &self.kept {
            timeline.platform.require_same(kept.platform)?;
            match kept.place {
                Place::Device(home) if home != timeline.raw.device && !self.crosses_devices => {
                    return Err(elsewhere(home, timeline.raw.device));
                }
                place => pinned |= place == Place::Pinned,
            }
        }
        for error_state in &self.error_states {
            error_state
                .admit()
                .or_else(|refusal| timeline.error_states.report(error_state).and(Err(refusal)))?;
        }
        require_awake(&timeline.platform, |segments| {
            !self.is_queued && self.kept.iter().any(|kept| kept.handle.resource().lies_in(segments))
        })?;
        Ok(pinned)
    }
}

#[cold]
fn elsewhere(home: Ordinal, stream: Ordinal) -> Error {
    Error::invalid(format!(
        "a buffer is on device {home} and the stream on device {stream}; copy it over first"
    ))
}
