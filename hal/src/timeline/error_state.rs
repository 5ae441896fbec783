//! Carrying a team's failure to whoever waits for its work, as NCCL's asynchronous errors are carried.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use symgpu_base::error::{Error, Result};

/// Something whose failure makes queued work end early with partial results, as a team's does.
///
/// A wait for such work, or for work ordered after it, returns the failure. Streams keep the state until
/// then, so it should own little.
pub trait ErrorState: Send + Sync {
    /// The first failure, if there is one. This is polled, so it is quick and never blocks.
    fn check(&self) -> Result<()>;

    /// As [`check`](Self::check), for a caller that does not tell the program.
    fn peek(&self) -> Result<()> {
        self.check()
    }

    /// Why new work is refused: the failure, or a reason that passes and does not spoil earlier work.
    fn admit(&self) -> Result<()> {
        self.check()
    }

    /// Whether its owner has been dropped. A stream then reports the failure once and works again.
    fn is_abandoned(&self) -> bool;

    /// How long its work may wait before it fails by itself.
    fn timeout(&self) -> Duration;
}

/// How long the host waits for work that depends on `states`. A team's own deadline goes first, as its error names the
/// rank at fault.
pub(crate) fn time_allowed(stream_timeout: Duration, states: &[Arc<dyn ErrorState>]) -> Duration {
    stream_timeout.saturating_add(states.iter().map(|state| state.timeout()).max().unwrap_or_default())
}

/// The error states that a stream's results depend on.
#[derive(Default)]
pub(crate) struct ErrorStates(Mutex<Vec<Dependency>>);

struct Dependency {
    state: Arc<dyn ErrorState>,
    /// The first work that it can still have spoilt.
    first: u64,
    /// The last work that depends on it.
    last: u64,
    reported: bool,
}

impl Dependency {
    fn is_over(&self) -> bool {
        self.reported && self.state.is_abandoned()
    }
}

/// A failure that outlives its stream, and keeps nothing of the team alive.
struct Failed(Error, Weak<dyn ErrorState>);

impl ErrorState for Failed {
    fn check(&self) -> Result<()> {
        Err(self.0.clone())
    }

    fn is_abandoned(&self) -> bool {
        self.1.upgrade().is_none_or(|state| state.is_abandoned())
    }

    fn timeout(&self) -> Duration {
        Duration::ZERO
    }
}

impl ErrorStates {
    /// Notes that the work from `first` to `last` depends on `state`.
    #[inline]
    pub fn add(&self, state: &Arc<dyn ErrorState>, first: u64, last: u64) {
        let mut list = self.0.lock();
        match list.iter_mut().find(|known| Arc::ptr_eq(&known.state, state)) {
            Some(known) => known.last = last.max(known.last),
            None => list.push(Dependency { state: state.clone(), first, last, reported: false }),
        }
    }

    /// Forgets the states that are abandoned, have not failed, and whose work up to `done` is over. A stream that only
    /// another library waits for would otherwise keep every team that it has served.
    pub fn forget_finished(&self, done: u64) {
        let is_finished = |known: &mut Dependency| {
            known.last <= done && known.state.is_abandoned() && known.state.peek().is_ok()
        };
        let _finished: Vec<_> = self.0.lock().extract_if(.., is_finished).collect();
    }

    pub fn has_failure(&self) -> bool {
        self.0.lock().iter().any(|known| known.state.peek().is_err())
    }

    pub fn all(&self) -> Vec<Arc<dyn ErrorState>> {
        self.up_to(u64::MAX)
    }

    fn up_to(&self, number: u64) -> Vec<Arc<dyn ErrorState>> {
        // Dropping a state can release memory, so that happens outside the lock.
        let _over: Vec<_>;
        let mut list = self.0.lock();
        _over = list.extract_if(.., |known| known.is_over()).collect();
        list.iter().filter(|known| known.first <= number).map(|known| known.state.clone()).collect()
    }

    /// The failure of `state`, for a caller that hands it to the program.
    #[inline]
    pub fn report(&self, state: &Arc<dyn ErrorState>) -> Result<()> {
        state.check().inspect_err(|_| {
            let mut list = self.0.lock();
            list.iter_mut()
                .filter(|known| Arc::ptr_eq(&known.state, state))
                .for_each(|known| known.reported = true);
        })
    }

    /// As [`report`](Self::report), for all that the results of the work `number` depend on.
    pub fn report_for(&self, number: u64) -> Result<()> {
        self.up_to(number).iter().try_for_each(|state| self.report(state))
    }

    /// Notes that the work up to `number` ended well.
    pub fn succeeded(&self, number: u64) {
        let _ended: Vec<_>;
        let mut list = self.0.lock();
        _ended = list.extract_if(.., |known| known.last <= number).collect();
        list.iter_mut().for_each(|known| known.first = known.first.max(number + 1));
    }

    /// Lets go of the states once all work is done, and keeps only their failures.
    pub fn close(&self) {
        let _states: Vec<_>;
        let mut list = self.0.lock();
        _states = std::mem::take(&mut *list);
        list.extend(_states.iter().filter_map(|known| {
            Some(Dependency {
                state: Arc::new(Failed(known.state.peek().err()?, Arc::downgrade(&known.state))),
                ..*known
            })
        }));
    }
}
