//! Joining through an all-gather that the program already has.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use symgpu_hal::internal::PlatformInternals;
use symgpu_hal::raw::Role;
use symgpu_hal::{Error, ErrorKind, Platform, Result};

use crate::bootstrap::JOIN;
use crate::bootstrap::custom::Bootstrap;
use crate::options::TeamOptions;
use crate::team::form::Parent;
use crate::team::handle::Team;

const AWAITED: &str = "the other ranks in the bootstrap's all-gather";

impl TeamOptions {
    /// Joins through `bootstrap`, and drives its futures on this thread. Collective.
    #[track_caller]
    pub fn join_through(&self, platform: &Platform, bootstrap: &mut dyn Bootstrap) -> Result<Team> {
        let (rank, size) = (bootstrap.rank(), bootstrap.size());
        self.join_with(platform, rank, size, |bytes| {
            block_on(platform, self.timeout, bootstrap.all_gather(bytes))
        })
    }

    /// Joins through `bootstrap` without blocking, on any executor. Collective.
    ///
    /// A thread of the library does the rest of the work. If the future is dropped, the other ranks get an error.
    pub async fn join_async(&self, platform: &Platform, bootstrap: &mut dyn Bootstrap) -> Result<Team> {
        if platform.host().takes_turns() {
            return self.join_through(platform, bootstrap);
        }
        let relay = Cancel(Arc::default());
        let (rank, size, parent) = (bootstrap.rank(), bootstrap.size(), Parent::new());
        let (options, worker, shared) = (self.clone(), platform.clone(), relay.0.clone());
        let work = move || {
            let mut all_gather = |bytes: &[u8]| shared.ask(&worker, options.timeout, bytes);
            let team = worker.call(JOIN, || options.form(&worker, rank, size, &mut all_gather, parent));
            shared.post(|state| state.team = Some(team));
        };
        platform.host().spawn(Role::Service("join"), Box::new(work)).map_err(|error| error.during(JOIN))?;
        loop {
            let request = poll_fn(|context| relay.0.next(context)).await;
            let bytes = match request {
                Request::Gather(bytes) => bytes,
                Request::Done(team) => return team,
            };
            let mut gather = bootstrap.all_gather(&bytes);
            // Meanwhile the thread can only give up, at its deadline.
            let step = poll_fn(|context| match relay.0.next(context) {
                Poll::Ready(Request::Done(team)) => Poll::Ready(Err(team)),
                _ => gather.as_mut().poll(context).map(Ok),
            });
            match step.await {
                Ok(reply) => relay.0.0.lock().reply = Some(reply),
                Err(team) => return team,
            }
        }
    }
}

/// Passes all-gathers from the thread that forms the team to the future that awaits it.
#[derive(Default)]
struct Relay(Mutex<State>);

#[derive(Default)]
struct State {
    request: Option<Vec<u8>>,
    reply: Option<Result<Vec<u8>>>,
    team: Option<Result<Team>>,
    waker: Option<Waker>,
    cancelled: bool,
}

enum Request {
    Gather(Vec<u8>),
    Done(Result<Team>),
}

struct Cancel(Arc<Relay>);

impl Drop for Cancel {
    fn drop(&mut self) {
        self.0.0.lock().cancelled = true;
    }
}

impl Relay {
    fn post(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.0.lock();
        change(&mut state);
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }

    fn ask(&self, platform: &Platform, timeout: Duration, bytes: &[u8]) -> Result<Vec<u8>> {
        self.post(|state| state.request = Some(bytes.to_vec()));
        platform.wait_for(&AWAITED, timeout, || match &mut *self.0.lock() {
            State { cancelled: true, .. } => Err(Error::new(ErrorKind::Aborted, "the join was cancelled")),
            state => state.reply.take().transpose(),
        })
    }

    fn next(&self, context: &Context<'_>) -> Poll<Request> {
        let mut state = self.0.lock();
        let request =
            state.team.take().map(Request::Done).or_else(|| state.request.take().map(Request::Gather));
        state.waker = Some(context.waker().clone());
        request.map_or(Poll::Pending, Poll::Ready)
    }
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Release);
    }
}

/// An executor that blocks through the backend, and has a deadline.
fn block_on<T>(platform: &Platform, timeout: Duration, future: impl Future<Output = Result<T>>) -> Result<T> {
    let (mut future, woken) = (pin!(future), Arc::new(Woken::default()));
    let (waker, start) = (Waker::from(woken.clone()), platform.now());
    loop {
        if let Poll::Ready(result) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return result;
        }
        // A future that keeps waking itself must meet the deadline too.
        let waited = platform.now() - start;
        let is_woken = || Ok((waited < timeout && woken.0.swap(false, Ordering::Acquire)).then_some(()));
        platform.wait_for(&AWAITED, timeout.saturating_sub(waited), is_woken).map_err(|_| {
            Error::new(ErrorKind::Timeout, format!("timed out after {timeout:?} waiting for {AWAITED}"))
        })?;
    }
}
