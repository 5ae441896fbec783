//! Waiting through stream operations, for teams whose kernels must not spin.
//!
//! A gate is a word of the control block that one rank fills and another empties. Both wait for constants, so a
//! graph can replay them. A stream's wait has no deadline, so each is announced to the [watchdog](super::watchdog).

use smallvec::SmallVec;

use super::control::Lane;
use super::watchdog::Awaited;
use crate::lifetime::Usage;
use crate::raw::{Address, WordOp};
use crate::{AsView, Error, ErrorKind, Result, Signal, Stream, Team, View};

pub(super) const EMPTY: u64 = 0;
pub(super) const FULL: u64 = 1;

/// What a backend takes in one call.
const BATCH: usize = 128;

type Ops<T> = SmallVec<[T; 32]>;

/// The building blocks of collectives for a team that [must not spin](Team::may_spin). Each can be captured, sees
/// the team's deadline and failure, and makes the earlier work of the streams that it waits for visible.
#[doc(hidden)]
impl Team {
    /// Holds `stream` until every rank's stream has got here.
    #[track_caller]
    pub fn gate_barrier(&self, stream: &Stream) -> Result<()> {
        self.platform().call("Team::gate_barrier", || {
            self.require_one_machine()?;
            let (rank, size) = (self.rank(), self.size());
            let peers = (1..size).map(|step| (rank + step) % size);
            let posts = peers.clone().flat_map(|peer| self.post(Lane::Barrier, peer));
            let gates: Ops<_> = peers.map(|peer| self.gate(Lane::Barrier, peer, rank)).collect();
            self.announced(stream, Awaited::Barrier, None, posts, &gates)
        })
    }

    /// Lets one [`gate_await`](Self::gate_await) of `peer` pass. It first waits until the previous post was taken.
    ///
    /// The caller keeps its posts to one peer in order.
    #[track_caller]
    pub fn gate_post(&self, stream: &Stream, peer: usize) -> Result<()> {
        self.platform().call("Team::gate_post", || {
            self.require_one_machine()?;
            self.require_rank(peer)?;
            self.announced(stream, Awaited::Room(peer), None, self.post(Lane::Pair, peer), &[])
        })
    }

    /// Holds `stream` until `peer` has posted. The caller keeps its waits for one peer in order.
    #[track_caller]
    pub fn gate_await(&self, stream: &Stream, peer: usize) -> Result<()> {
        self.platform().call("Team::gate_await", || {
            self.require_one_machine()?;
            self.require_rank(peer)?;
            self.announced(stream, Awaited::Post(peer), None, [], &[self.gate(Lane::Pair, peer, self.rank())])
        })
    }

    /// Holds `stream` until `signal` equals `value`, or if not `exactly`, is at least that, as a [`WordOp`]
    /// compares. If the team fails, the word is overwritten to end the wait.
    #[track_caller]
    pub fn gate_signal(&self, stream: &Stream, signal: Signal<'_>, value: u64, exactly: bool) -> Result<()> {
        self.platform().call("Team::gate_signal", || {
            let signal = signal.view();
            self.own_block(signal)?;
            let address = signal.address();
            let wait = if exactly { WordOp::WaitEqual } else { WordOp::WaitAtLeast };
            self.announced(
                stream,
                Awaited::Signal { address, value },
                Some(signal),
                [wait(address, value)],
                &[],
            )
        })
    }

    fn gate(&self, lane: Lane, from: usize, to: usize) -> Address {
        self.health().control.gate(lane, from, to).address
    }

    fn post(&self, lane: Lane, peer: usize) -> [WordOp; 2] {
        let gate = self.gate(lane, self.rank(), peer);
        [WordOp::WaitEqual(gate, EMPTY), WordOp::Write(gate, FULL)]
    }

    /// Queues `first`, and then takes the posts in `gates`.
    fn announced(
        &self,
        stream: &Stream,
        awaited: Awaited,
        signal: Option<View<'_, u64>>,
        first: impl IntoIterator<Item = WordOp>,
        gates: &[Address],
    ) -> Result<()> {
        self.require_stream(stream)?;
        if self.may_spin() {
            let cause =
                "this team's kernels spin, so it has no gates; form it with TeamOptions::stream_waits";
            return Err(Error::new(ErrorKind::InvalidState, cause));
        }
        let sign = self.0.presence.watchdog.sign_for(stream)?;
        let mut usage = Usage::new();
        self.add_to(usage.keep(&sign));
        if let Some(signal) = signal {
            usage.touch(signal);
        }
        if matches!(awaited, Awaited::Barrier) {
            usage.serialize(&self.0.barriers);
        }
        let mut ops: Ops<_> = sign.put_up(awaited).chain(first).collect();
        ops.extend(gates.iter().map(|&gate| WordOp::WaitEqual(gate, FULL)));
        // In this order, an empty gate under a sign means that the peer has not posted.
        ops.push(sign.take_down());
        ops.extend(gates.iter().map(|&gate| WordOp::Write(gate, EMPTY)));
        stream.enqueue(&usage, |backend, raw| {
            // SAFETY: `usage` keeps the words, and the watchdog ends every wait that is announced.
            let queued = ops.chunks(BATCH).try_for_each(|ops| unsafe { backend.word_ops(raw, ops) });
            // Some of it may be queued, so the ranks are out of step.
            queued.map_err(|error| self.fail(error))
        })
    }
}
