//! Teams whose ranks are threads that the library starts.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use symgpu_hal::internal::PlatformInternals;
use symgpu_hal::raw::{Role, Wait};
use symgpu_hal::{Error, ErrorKind, Platform, Result};

use crate::bootstrap::threads::ThreadGather;
use crate::errors::aborted;
use crate::id::TeamId;
use crate::options::{MAX_RANKS, TeamOptions, require_rank_in};
use crate::team::form::{Parent, TeamBuilder, ThreadGroup};
use crate::team::handle::Team;

enum Failure {
    Error(Error),
    Panic(Box<dyn Any + Send>),
}

impl Failure {
    /// Whether it may only follow from another rank's failure.
    fn is_echo(&self) -> bool {
        matches!(self, Self::Error(error) if matches!(error.kind(), ErrorKind::Aborted | ErrorKind::PeerLost))
    }
}

/// What the ranks leave for the thread that started them.
struct Scope<R> {
    results: Mutex<Vec<Option<R>>>,
    failure: Mutex<Option<Failure>>,
    group: ThreadGroup,
}

impl<R> Scope<R> {
    fn fail(&self, rank: usize, failure: Failure) {
        let abort = match &failure {
            Failure::Error(error) => aborted(rank, error),
            Failure::Panic(_) => aborted(rank, "it panicked"),
        };
        let mut first = self.failure.lock();
        if first.as_ref().is_none_or(|first| first.is_echo() && !failure.is_echo()) {
            *first = Some(failure);
        }
        let mut group = self.group.lock();
        let abort = group.failure.get_or_insert(abort).clone();
        for health in group.ranks.iter().filter_map(Weak::upgrade) {
            health.fail(abort.clone());
        }
    }
}

/// Counts a thread until its closure has been run or dropped.
struct Running(Arc<AtomicUsize>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Release);
    }
}

type Run<'a> = dyn Fn(usize) + Sync + 'a;

/// Not a reference, which would have to stay valid until the thread's closure returns, after its count is gone.
#[derive(Clone, Copy)]
struct Borrowed(*const Run<'static>);

// SAFETY: it stands for a shared reference to what is `Sync`.
unsafe impl Send for Borrowed {}

impl Borrowed {
    /// # Safety
    ///
    /// What it points to is alive.
    unsafe fn call(self, rank: usize) {
        // SAFETY: the caller's promise.
        unsafe { (*self.0)(rank) }
    }
}

/// Waits for the threads however the scope is left, as they borrow from it.
struct Join<'a>(&'a Platform, Arc<AtomicUsize>);

impl Drop for Join<'_> {
    fn drop(&mut self) {
        let wait = Wait::idle(&"its ranks to return", Duration::from_millis(2));
        while !self.0.host().wait(wait, &mut || self.1.load(Ordering::Acquire) == 0) {}
    }
}

impl Team {
    /// Runs `body` on `size` threads, as the ranks of a new team, and returns their results in rank order.
    ///
    /// A rank that returns an error or panics aborts the team and those split off it. The first such error is
    /// returned, or the panic resumed, once all ranks have ended.
    pub fn threads<R: Send>(
        platform: &Platform,
        size: usize,
        body: impl Fn(Team) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        TeamOptions::new().threads(platform, size, body)
    }
}

impl TeamOptions {
    /// As [`Team::threads`], with these options.
    pub fn threads<R: Send>(
        &self,
        platform: &Platform,
        size: usize,
        body: impl Fn(Team) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        const NAME: &str = "Team::threads";
        let id = require_rank_in(0, size, MAX_RANKS)
            .and_then(|()| TeamId::new())
            .map_err(|error| error.during(NAME))?;
        let results = Mutex::new((0..size).map(|_| None).collect());
        let scope = Scope { results, failure: Mutex::new(None), group: ThreadGroup::default() };
        let (start, end) =
            (std::ptr::from_ref(&scope.results).addr(), std::ptr::from_ref(&scope.failure).addr());

        let join = |rank| {
            let interrupt = || scope.group.lock().failure.clone().map_or(Ok(()), Err);
            let mut gather = ThreadGather::new(platform, id, rank, size, self.timeout, &interrupt);
            let parent = Parent { group: Some(scope.group.clone()), ..Parent::new() };
            let builder =
                TeamBuilder { rank, size, names: &[], all_gather: &mut |bytes| gather.all_gather(bytes) };
            builder.form(self.place(platform, rank, None), self, parent)
        };
        let run = |rank: usize| {
            platform.inspect(|inspector| inspector.acquire(start));
            match catch_unwind(AssertUnwindSafe(|| body(platform.call(NAME, || join(rank))?))) {
                Ok(Ok(result)) => scope.results.lock()[rank] = Some(result),
                Ok(Err(error)) => scope.fail(rank, Failure::Error(error)),
                Err(panic) => scope.fail(rank, Failure::Panic(panic)),
            }
            platform.inspect(|inspector| inspector.release(end));
        };

        platform.inspect(|inspector| inspector.release(start));
        let threads = Join(platform, Arc::default());
        // SAFETY: only the lifetime changes.
        let run =
            Borrowed(unsafe { std::mem::transmute::<*const Run<'_>, *const Run<'static>>(&raw const run) });
        for rank in 0..size {
            threads.1.fetch_add(1, Ordering::Relaxed);
            let running = Running(threads.1.clone());
            let thread = move || {
                let _running = running;
                // SAFETY: `threads` waits for `running` to drop, before what `run` borrows is dropped.
                unsafe { run.call(rank) };
            };
            if let Err(error) = platform.host().spawn(Role::Rank(rank), Box::new(thread)) {
                scope.fail(rank, Failure::Error(error.during(NAME)));
                break;
            }
        }
        drop(threads);
        platform.inspect(|inspector| inspector.acquire(end));
        match scope.failure.into_inner() {
            None => Ok(scope.results.into_inner().into_iter().flatten().collect()),
            Some(Failure::Error(error)) => Err(error),
            Some(Failure::Panic(panic)) => resume_unwind(panic),
        }
    }
}
