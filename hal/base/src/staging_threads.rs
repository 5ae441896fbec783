//! Copying host memory with several threads, as one cannot keep the bus busy.

use std::num::NonZero;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use crate::host::{HasHost, Role, Wait};

const PIECE: usize = 128 << 10;
/// Starting a thread pays only if it gets this much to copy.
const BYTES_FOR_EACH_HELPER: usize = 4 << 20;
const SPIN: Duration = Duration::from_millis(1);

static MOST_HELPERS: LazyLock<usize> =
    LazyLock::new(|| (std::thread::available_parallelism().map_or(1, NonZero::get) * 7 / 8).min(14));

/// Threads that help one caller until this is dropped. The caller works too, so it needs none of them to start.
#[allow(missing_debug_implementations)]
pub struct StagingThreads(Option<Arc<Jobs>>);

/// Two copies take turns, so that the helpers go on with one while the caller hands the other to the driver.
#[derive(Default)]
struct Jobs {
    both: [Job; 2],
    older: AtomicUsize,
    is_finished: AtomicBool,
}

/// One copy. Its ends and size change only while no piece is unfinished.
#[derive(Default)]
#[repr(align(128))]
struct Job {
    to: AtomicPtr<u8>,
    from: AtomicPtr<u8>,
    bytes: AtomicUsize,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
}

impl StagingThreads {
    /// Threads for copying `bytes` in all.
    pub fn new(context: &impl HasHost, bytes: usize) -> Self {
        let helpers = bytes / BYTES_FOR_EACH_HELPER;
        if helpers == 0 || context.host().takes_turns() {
            return Self(None);
        }
        let jobs = Arc::new(Jobs::default());
        start_helpers(context, &jobs, helpers.min(*MOST_HELPERS));
        Self(Some(jobs))
    }

    /// Starts a copy, and finishes the one before it.
    ///
    /// # Safety
    ///
    /// The slices have one length, and stay valid and untouched until the next call returns, or the threads are dropped.
    pub unsafe fn advance(&mut self, to: &mut [u8], from: &[u8]) {
        let Some(jobs) = &self.0 else { return to.copy_from_slice(from) };
        let older = jobs.older.load(Ordering::Relaxed);
        let (job, pieces) = (&jobs.both[1 - older], from.len().div_ceil(PIECE));
        job.to.store(to.as_mut_ptr(), Ordering::Relaxed);
        job.from.store(from.as_ptr().cast_mut(), Ordering::Relaxed);
        job.bytes.store(from.len(), Ordering::Relaxed);
        job.unfinished.store(pieces, Ordering::Relaxed);
        job.unclaimed.store(pieces, Ordering::Release);
        jobs.both[older].finish();
        jobs.older.store(1 - older, Ordering::Relaxed);
    }
}

impl Drop for StagingThreads {
    fn drop(&mut self) {
        if let Some(jobs) = &self.0 {
            jobs.both.iter().for_each(Job::finish);
            jobs.is_finished.store(true, Ordering::Relaxed);
        }
    }
}

/// Starts one helper, which starts the others.
fn start_helpers(context: &impl HasHost, jobs: &Arc<Jobs>, helpers: usize) {
    let Some(others) = helpers.checked_sub(1) else { return };
    let (own, jobs) = (context.clone(), jobs.clone());
    let help = Box::new(move || {
        start_helpers(&own, &jobs, others / 2);
        start_helpers(&own, &jobs, others - others / 2);
        let is_finished = || jobs.is_finished.load(Ordering::Relaxed);
        let has_work = || jobs.both.iter().any(|job| job.unclaimed.load(Ordering::Relaxed) > 0);
        while !is_finished() {
            let older = jobs.older.load(Ordering::Relaxed);
            if !jobs.both[older].copy_piece() && !jobs.both[1 - older].copy_piece() {
                let wait = Wait::idle(&"memory to copy", SPIN).spinning(SPIN);
                own.host().wait(wait, &mut || has_work() || is_finished());
            }
        }
    });
    if let Err(error) = context.host().spawn(Role::Service("copier"), help) {
        tracing::debug!(%error, "a transfer goes on with fewer threads");
    }
}

impl Job {
    /// Copies one piece, if any is left.
    fn copy_piece(&self) -> bool {
        let claim =
            self.unclaimed.try_update(Ordering::Acquire, Ordering::Relaxed, |left| left.checked_sub(1));
        let Ok(left) = claim else { return false };
        let start = (left - 1) * PIECE;
        let bytes = PIECE.min(self.bytes.load(Ordering::Relaxed) - start);
        let (to, from) = (self.to.load(Ordering::Relaxed), self.from.load(Ordering::Relaxed));
        // SAFETY: both slices are valid until every piece is finished, and this one is ours alone.
        unsafe { copy_past_the_cache(to.add(start), from.add(start), bytes) };
        self.unfinished.fetch_sub(1, Ordering::Release);
        true
    }

    /// It has no deadline: the slices cannot be given back sooner, and each helper is within one short copy.
    fn finish(&self) {
        while self.copy_piece() {}
        for attempt in 0u64.. {
            match self.unfinished.load(Ordering::Acquire) {
                0 => break,
                _ if attempt < 4096 => std::hint::spin_loop(),
                _ => std::thread::yield_now(),
            }
        }
    }
}

/// Ordinary stores would first read the destination, and memory's bandwidth is what limits these threads.
///
/// # Safety
///
/// As for `copy_nonoverlapping`.
#[cfg(target_arch = "x86_64")]
unsafe fn copy_past_the_cache(to: *mut u8, from: *const u8, bytes: usize) {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si128};
    const LINE: usize = 64;
    /// The hardware's own prefetching stops at each page.
    const AHEAD: usize = 2048;
    let head = (to.addr().wrapping_neg() % LINE).min(bytes);
    let tail = head + (bytes - head) / LINE * LINE;
    // Unoptimised, the loop below is far slower than a plain copy.
    let tail = if cfg!(debug_assertions) { tail.min(head + LINE) } else { tail };
    // SAFETY: all three parts lie within the ranges, the middle one is aligned, and a prefetch cannot fault.
    unsafe {
        to.copy_from_nonoverlapping(from, head);
        for line in (head..tail).step_by(LINE) {
            _mm_prefetch::<_MM_HINT_T1>(from.wrapping_add(line + AHEAD).cast());
            for at in [line, line + 16, line + 32, line + 48] {
                _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
            }
        }
        _mm_sfence();
        to.add(tail).copy_from_nonoverlapping(from.add(tail), bytes - tail);
    }
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn copy_past_the_cache(to: *mut u8, from: *const u8, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe { to.copy_from_nonoverlapping(from, bytes) }
}
