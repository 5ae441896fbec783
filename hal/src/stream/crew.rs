//! Copying host memory with several threads, as one cannot keep the bus busy.

use std::num::NonZero;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use crate::Platform;
use crate::raw::{Role, Wait};

const PIECE: usize = 128 << 10;
/// Starting a thread pays only if it gets this much to copy.
const BYTES_FOR_EACH_HELPER: usize = 4 << 20;
const SPIN: Duration = Duration::from_millis(1);

static MOST_HELPERS: LazyLock<usize> =
    LazyLock::new(|| (std::thread::available_parallelism().map_or(1, NonZero::get) - 1).min(11));

/// Threads that help one caller until this is dropped. The caller works too, so it needs none of them to start.
pub(super) struct Crew(Option<Arc<Job>>);

/// The copy in progress. Its ends and size change only while no piece is unfinished.
#[derive(Default)]
struct Job {
    to: AtomicPtr<u8>,
    from: AtomicPtr<u8>,
    bytes: AtomicUsize,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    is_dismissed: AtomicBool,
}

impl Crew {
    /// A crew for copying `bytes` in all.
    pub fn new(platform: &Platform, bytes: usize) -> Self {
        let helpers = bytes / BYTES_FOR_EACH_HELPER;
        if helpers == 0 || platform.host().takes_turns() {
            return Self(None);
        }
        let job = Arc::new(Job::default());
        hire(platform, &job, helpers.min(*MOST_HELPERS));
        Self(Some(job))
    }

    pub fn copy(&mut self, to: &mut [u8], from: &[u8]) {
        let Some(job) = self.0.as_ref().filter(|_| to.len() == from.len()) else {
            return to.copy_from_slice(from);
        };
        let pieces = from.len().div_ceil(PIECE);
        job.to.store(to.as_mut_ptr(), Ordering::Relaxed);
        job.from.store(from.as_ptr().cast_mut(), Ordering::Relaxed);
        job.bytes.store(from.len(), Ordering::Relaxed);
        job.unfinished.store(pieces, Ordering::Relaxed);
        job.unclaimed.store(pieces, Ordering::Release);
        job.work();
        // No deadline: the slices cannot be given back sooner, and each helper is within one short copy.
        for attempt in 0u64.. {
            match job.unfinished.load(Ordering::Acquire) {
                0 => break,
                _ if attempt < 4096 => std::hint::spin_loop(),
                _ => std::thread::yield_now(),
            }
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        if let Some(job) = &self.0 {
            job.is_dismissed.store(true, Ordering::Relaxed);
        }
    }
}

/// Starts one helper, who starts the others.
fn hire(platform: &Platform, job: &Arc<Job>, helpers: usize) {
    let Some(others) = helpers.checked_sub(1) else { return };
    let (own, job) = (platform.clone(), job.clone());
    let help = Box::new(move || {
        hire(&own, &job, others / 2);
        hire(&own, &job, others - others / 2);
        let is_dismissed = || job.is_dismissed.load(Ordering::Relaxed);
        while !is_dismissed() {
            job.work();
            let wait = Wait::idle(&"memory to copy", SPIN).spinning(SPIN);
            own.host().wait(wait, &mut || job.unclaimed.load(Ordering::Relaxed) > 0 || is_dismissed());
        }
    });
    if let Err(error) = platform.host().spawn(Role::Service("copier"), help) {
        tracing::debug!(%error, "a transfer goes on with fewer threads");
    }
}

impl Job {
    fn work(&self) {
        let claim =
            || self.unclaimed.try_update(Ordering::Acquire, Ordering::Relaxed, |left| left.checked_sub(1));
        while let Ok(left) = claim() {
            let start = (left - 1) * PIECE;
            let bytes = PIECE.min(self.bytes.load(Ordering::Relaxed) - start);
            let (to, from) = (self.to.load(Ordering::Relaxed), self.from.load(Ordering::Relaxed));
            // SAFETY: `Crew::copy` holds both slices until every piece is finished, and this one is ours alone.
            unsafe { to.add(start).copy_from_nonoverlapping(from.add(start), bytes) };
            self.unfinished.fetch_sub(1, Ordering::Release);
        }
    }
}
