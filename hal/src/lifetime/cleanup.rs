//! Releasing what was dropped, without making the dropper wait.
//!
//! A driver's free can wait for every running kernel. If one of them waits for the freeing rank, that is a
//! deadlock. So frees run on a thread of their own, and only while no waiting work is queued on the card.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::backlog::{Backlog, Chore};
use super::{Timeline, Uses};
use crate::raw::{Backend, Ordinal, Wait};
use crate::{DEFAULT_TIMEOUT, Device, Platform, Result};

const NAP: Duration = Duration::from_micros(200);

/// Whose kernels a free may wait for.
#[derive(Clone, Copy)]
pub enum Reach {
    Device(Ordinal),
    /// Every card's: pinned memory and segments are mapped on all of them.
    Everywhere,
}

pub(crate) struct Cleanup {
    cards: Vec<CardActivity>,
    followers: Arc<Backlog<Follower>>,
    frees: Arc<Backlog<Free>>,
}

#[derive(Default)]
struct CardActivity {
    /// Shared while waiting work is queued, exclusive during a free.
    gate: RwLock<()>,
    timelines: Mutex<Vec<Weak<Timeline>>>,
    unseen_waits: AtomicUsize,
    /// Room for streams costs time and memory, so it is kept only once ranks can wait for each other.
    has_had_team: AtomicBool,
}

struct Follower {
    uses: Uses,
    action: Box<dyn FnOnce() + Send>,
}

struct Free {
    reach: Reach,
    action: Box<DriverCall>,
}

type DriverCall = dyn FnOnce(&dyn Backend) -> Result<()> + Send;

impl Chore for Follower {
    fn is_due(&self, _: &Platform) -> bool {
        self.uses.are_over()
    }

    fn run(self, _: &Platform) -> Option<Self> {
        (self.action)();
        None
    }
}

impl Chore for Free {
    fn is_due(&self, platform: &Platform) -> bool {
        platform.cleanup().within(self.reach).iter().all(CardActivity::allows_frees)
    }

    fn run(self, platform: &Platform) -> Option<Self> {
        let cards = platform.cleanup().within(self.reach);
        let gates: Option<Vec<_>> = cards.iter().map(|card| card.gate.try_write()).collect();
        if gates.is_none() || !self.is_due(platform) {
            return Some(self);
        }
        log_failure((self.action)(platform.backend()));
        None
    }
}

impl CardActivity {
    fn all(&self, holds: impl Fn(&Timeline) -> bool) -> bool {
        self.timelines.lock().iter().filter_map(Weak::upgrade).all(|timeline| holds(&timeline))
    }

    fn allows_frees(&self) -> bool {
        self.unseen_waits.load(Ordering::Acquire) == 0
            && self.all(|timeline| !timeline.is_capturing() && timeline.is_quiet())
    }
}

impl Cleanup {
    pub fn new(devices: usize) -> Self {
        Self {
            cards: (0..devices).map(|_| CardActivity::default()).collect(),
            followers: Backlog::new("janitor"),
            frees: Backlog::new("reaper"),
        }
    }

    pub fn register(&self, timeline: &Arc<Timeline>) {
        let mut timelines = self.cards[timeline.raw.device].timelines.lock();
        timelines.retain(|timeline| timeline.strong_count() > 0);
        timelines.push(Arc::downgrade(timeline));
    }

    /// Keeps frees away while waiting work is queued on `device`.
    #[inline]
    pub fn hold_frees(&self, device: Ordinal) -> RwLockReadGuard<'_, ()> {
        self.cards[device].gate.read()
    }

    /// How many pieces of waiting work other libraries' graphs hold. Nothing is freed on the card meanwhile.
    pub fn unseen_waits(&self, device: Ordinal) -> &AtomicUsize {
        &self.cards[device].unseen_waits
    }

    pub fn is_settled(&self) -> bool {
        // A follower can add a free, and a free can drop something that adds a follower.
        self.followers.is_empty() && self.frees.is_empty() && self.followers.is_empty()
    }

    fn within(&self, reach: Reach) -> &[CardActivity] {
        match reach {
            Reach::Device(device) => &self.cards[device..=device],
            Reach::Everywhere => &self.cards,
        }
    }
}

impl Platform {
    /// Has the driver make room for later streams and graphs, if it is short of it and that cannot deadlock now.
    pub(crate) fn keep_room_for_streams(&self, device: Ordinal) {
        let card = &self.cleanup().cards[device];
        if card.has_had_team.load(Ordering::Acquire)
            && self.backend().is_short_of_streams(device)
            && let Some(_alone) = card.gate.try_write()
            && card.allows_frees()
        {
            log_shortage(self.backend().make_room_for_streams(device));
        }
    }

    /// Runs `action`, which must not block, once `uses` are over: here if that is known, or else on a thread.
    pub(crate) fn after(&self, uses: Uses, action: impl FnOnce() + Send + 'static) {
        if uses.are_known_before(None) {
            action();
        } else {
            self.cleanup().followers.push(self, Follower { uses, action: Box::new(action) });
        }
    }

    /// Runs `action`, which must not block, soon and elsewhere.
    pub(crate) fn on_another_thread(&self, action: impl FnOnce() + Send + 'static) {
        self.cleanup().followers.push(self, Follower { uses: Uses::default(), action: Box::new(action) });
    }

    /// Gives something back to the driver once `uses` are over and no kernel within `reach` waits.
    pub(crate) fn free_after(
        &self,
        uses: Uses,
        reach: Reach,
        action: impl FnOnce(&dyn Backend) -> Result<()> + Send + 'static,
    ) {
        let platform = self.clone();
        let free = Free { reach, action: Box::new(action) };
        self.after(uses, move || platform.cleanup().frees.push(&platform, free));
    }

    /// Finishes the drops whose work is done, so that the caller sees their effect. It frees nothing.
    pub(crate) fn collect(&self) {
        let followers = &self.cleanup().followers;
        followers.run_due(self);
        if followers.is_running() {
            self.wait_briefly(Duration::from_secs(1), || !followers.is_running());
        }
    }

    /// Gives the pending frees up to `patience` to happen.
    pub(crate) fn await_frees(&self, patience: Duration) {
        self.collect();
        self.wait_briefly(patience, || self.cleanup().is_settled());
    }

    pub(crate) fn wait_briefly(&self, patience: Duration, mut ready: impl FnMut() -> bool + Send) {
        let wait = Wait::idle(&"memory to be given back", NAP).spinning(NAP);
        self.host().wait(wait.until(self.now() + patience), &mut ready);
    }
}

impl Device {
    /// For the card's first team: lets a rank make streams and graphs while its peers already wait for it.
    pub(crate) fn expect_ranks(&self) {
        let (backend, device) = (self.platform().backend(), self.ordinal());
        let has_had_team = &self.platform().cleanup().cards[device].has_had_team;
        let is_short = || backend.is_short_of_streams(device);
        if !has_had_team.swap(true, Ordering::AcqRel) && is_short() {
            log_shortage(
                self.load_code(|| if is_short() { backend.make_room_for_streams(device) } else { Ok(()) }),
            );
        }
    }

    /// Runs a driver call that may load code, once no work on the card waits for a peer or the host.
    ///
    /// Such a call waits for running kernels and blocks other threads' launches meanwhile, so a peer could not
    /// end the wait. `load` does not go through [`Platform::call`], and queues no work that waits.
    pub(crate) fn load_code<R>(&self, load: impl FnOnce() -> Result<R>) -> Result<R> {
        let platform = self.platform();
        let card = &platform.cleanup().cards[self.ordinal()];
        let what = &"the device's waiting work to end, as code cannot load before that (load modules and warm \
                     multiplies up before any rank starts to wait)";
        let deadline = platform.now() + DEFAULT_TIMEOUT;
        loop {
            if let Some(_alone) = card.gate.try_write_for(Duration::from_millis(1))
                && card.all(Timeline::is_quiet)
            {
                return load();
            }
            let left = deadline.saturating_sub(platform.now());
            let is_worth_trying = || !left.is_zero() && card.all(Timeline::is_quiet);
            platform.wait_for(what, left, || Ok(is_worth_trying().then_some(())))?;
        }
    }
}

fn log_shortage(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!(%error, "making a stream or a graph may wait for running kernels");
    }
}

/// A release has no caller to return its error to.
pub fn log_failure(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!(%error, "a resource could not be released");
    }
}
