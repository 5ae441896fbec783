//! What one piece of work uses, and queueing it with that on record.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;

use super::timeline::MARK_EVERY;
use super::{Doorbell, ErrorState, Held, Serial, Timeline, TimelineState, UseLog};
use crate::raw::Ordinal;
use crate::{Error, ErrorKind, Platform, Pod, Result, View};

/// Where a resource can be used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Device(Ordinal),
    Pinned,
    Anywhere,
}

/// Something that queued work can use.
pub(crate) trait Resource: Send + Sync + 'static {
    fn platform(&self) -> &Platform;
    fn uses(&self) -> &UseLog;
    fn place(&self) -> Place;

    /// Whether it is only lent for a while, so that no graph can keep it.
    fn is_scoped(&self) -> bool {
        false
    }
}

/// A borrowed `Arc` of any resource, which is cloned only for a capture.
pub(super) trait Keep: Sync {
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
pub(super) struct Kept<'a> {
    pub handle: &'a dyn Keep,
    platform: &'a Platform,
    uses: &'a UseLog,
    place: Place,
}

impl<'a> Kept<'a> {
    #[inline]
    fn of<R: Resource>(handle: &'a Arc<R>) -> Self {
        Self { handle, platform: handle.platform(), uses: handle.uses(), place: handle.place() }
    }
}

/// What one piece of work uses and depends on. See [`Stream::submit`](crate::Stream::submit).
#[derive(Default)]
pub struct Usage<'a> {
    pub(super) kept: SmallVec<[Kept<'a>; 8]>,
    pub(super) fates: SmallVec<[&'a Arc<dyn ErrorState>; 2]>,
    pub(super) serials: SmallVec<[&'a Serial; 2]>,
    pub(super) doorbell: Option<&'a Arc<Doorbell>>,
    pub(super) waits: bool,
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
        self.kept.push(Kept::of(view.allocation()));
        self
    }

    /// The work needs this value alive.
    #[inline]
    pub fn keep<T: Send + Sync>(&mut self, held: &'a Held<T>) -> &mut Self {
        self.kept.push(Kept::of(&held.0));
        self
    }

    /// The work's results are good only if `fate` has not failed. Once it has, the work is refused.
    pub fn depend_on(&mut self, fate: &'a Arc<dyn ErrorState>) -> &mut Self {
        self.fates.push(fate);
        self
    }

    /// The work may wait for a peer or for the host, so nothing may be freed on its card until it is done.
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

    /// The work needs the thread that sleeps on `doorbell`, of which a card has one.
    pub(crate) fn ring(&mut self, doorbell: Option<&'a Arc<Doorbell>>) -> &mut Self {
        self.doorbell = doorbell.or(self.doorbell);
        self
    }

    /// The work is a copy, which can reach every device's memory.
    pub(crate) fn cross_devices(&mut self) -> &mut Self {
        self.crosses_devices = true;
        self
    }

    /// What must be on record for work that is already queued, which a failed fate can no longer refuse.
    pub(crate) fn lifetimes_only(&self) -> Self {
        Self { kept: self.kept.clone(), waits: self.waits, ..Self::default() }
    }

    pub(super) fn refuse_scoped(&self) -> Result<()> {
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
        for fate in &self.fates {
            fate.check().inspect_err(|_| timeline.watchlist.reported(fate))?;
        }
        Ok(pinned)
    }
}

#[cold]
fn elsewhere(home: Ordinal, stream: Ordinal) -> Error {
    Error::invalid(format!(
        "a buffer is on device {home} and the stream on device {stream}; copy it over first"
    ))
}

impl Timeline {
    /// Notes `usage` for the next piece of work, which `enqueue` then queues.
    #[inline]
    pub fn submit<R>(
        self: &Arc<Self>,
        usage: &Usage<'_>,
        enqueue: impl FnOnce(&mut TimelineState) -> Result<R>,
    ) -> Result<R> {
        let pinned = usage.validate(self)?;
        let _no_frees = usage.waits.then(|| self.platform.cleanup().hold_frees(self.raw.device));
        if self.is_in_foreign_capture()? {
            let mut state = self.state.lock();
            self.keep_in_foreign_graph(usage)?;
            state.in_foreign_capture = true;
            return enqueue(&mut state);
        }
        self.wait_for_room();
        let mut serials: SmallVec<[_; 2]> = SmallVec::new();
        if !usage.serials.is_empty() {
            match self.current_recording() {
                Some(recording) => recording.serialize(self, &usage.serials)?,
                None => serials.extend(usage.serials.iter().map(|serial| serial.0.lock())),
            }
        }
        for (last, number) in serials.iter().filter_map(|last| last.as_ref()) {
            if !Arc::ptr_eq(last, self) {
                self.platform.require_same(&last.platform)?;
                last.precede(*number, self.raw)?;
            }
        }

        let mut state = self.state.lock();
        state.in_foreign_capture = false;
        if let Some(recording) = state.recording() {
            usage.refuse_scoped()?;
            recording.note(usage);
            return enqueue(&mut state);
        }
        // Noted first: a call that fails or panics may still have queued something.
        state.submitted += 1;
        let number = state.submitted;
        for kept in &usage.kept {
            kept.uses.note(self, number);
        }
        for fate in &usage.fates {
            self.watchlist.add(fate, number);
        }
        for last in &mut serials {
            match &mut **last {
                Some((timeline, last)) if Arc::ptr_eq(timeline, self) => *last = number,
                other => *other = Some((self.clone(), number)),
            }
        }
        if usage.waits {
            self.note_waiting(number);
        }
        if let Some(doorbell) = usage.doorbell {
            doorbell.announce(self, number);
        }
        let is_watched = pinned || usage.doorbell.is_some();
        self.in_turn(&mut state, |state| {
            let result = enqueue(state);
            if is_watched || number.is_multiple_of(MARK_EVERY) || self.exposed.load(Ordering::Relaxed) {
                // The host wants to know as soon as this work is done. Without the marker it learns that later.
                let _ = self.mark(state);
            }
            result
        })
    }
}

impl fmt::Debug for Usage<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Usage").finish_non_exhaustive()
    }
}
