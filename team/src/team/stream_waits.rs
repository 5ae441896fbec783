//! Waiting for peers through stream operations.

use symgpu_hal::extend::Usage;
use symgpu_hal::internal::StreamInternals;
use symgpu_hal::{AsView, Error, ErrorKind, Result, Stream, View};

use crate::heap::buffer::Signal;
use crate::shared_gpu::stream_waits::wait_ops;
use crate::shared_gpu::wait_records::Awaited;
use crate::team::handle::Team;

/// What a backend takes in one call.
const BATCH: usize = 128;

/// For libraries of kernels: the building blocks of collectives for a team that [must not spin](Team::may_spin). Each
/// can be captured, sees the team's deadline and failure, and makes the earlier work of the streams that it waits for
/// visible.
impl Team {
    /// Holds `stream` until every rank's stream has got here.
    #[track_caller]
    pub fn flag_barrier(&self, stream: &Stream) -> Result<()> {
        self.platform().call("Team::flag_barrier", || {
            self.require_one_machine()?;
            self.queue_wait(stream, Awaited::Barrier, None)
        })
    }

    /// Lets one [`flag_wait`](Self::flag_wait) of `peer` pass. It first waits until the previous post was taken.
    ///
    /// The caller keeps its posts to one peer in order.
    #[track_caller]
    pub fn flag_post(&self, stream: &Stream, peer: usize) -> Result<()> {
        self.platform().call("Team::flag_post", || {
            self.require_one_machine()?;
            self.require_rank(peer)?;
            self.queue_wait(stream, Awaited::Credit(peer), None)
        })
    }

    /// Holds `stream` until `peer` has posted. The caller keeps its waits for one peer in order.
    #[track_caller]
    pub fn flag_wait(&self, stream: &Stream, peer: usize) -> Result<()> {
        self.platform().call("Team::flag_wait", || {
            self.require_one_machine()?;
            self.require_rank(peer)?;
            self.queue_wait(stream, Awaited::Post(peer), None)
        })
    }

    /// Holds `stream` until `signal` equals `value`, or if not `exactly`, is at least that, as a
    /// [`WordOp`](symgpu_hal::raw::WordOp) compares. If the team fails, the word is overwritten to end the wait.
    #[track_caller]
    pub fn flag_wait_signal(
        &self,
        stream: &Stream,
        signal: Signal<'_>,
        value: u64,
        exactly: bool,
    ) -> Result<()> {
        self.platform().call("Team::flag_wait_signal", || {
            let signal = signal.view();
            self.0.heap.own_block(signal)?;
            self.queue_wait(
                stream,
                Awaited::Signal { address: signal.address(), value, exactly },
                Some(signal),
            )
        })
    }

    fn queue_wait(&self, stream: &Stream, awaited: Awaited, signal: Option<View<'_, u64>>) -> Result<()> {
        self.require_stream(stream)?;
        if self.may_spin() {
            let cause = "this team's kernels spin, so it has no stream-wait flags; form it with TeamOptions::stream_waits";
            return Err(Error::new(ErrorKind::InvalidState, cause));
        }
        let record = self.0.heap.membership.watchdog.record_for(stream)?;
        let mut usage = Usage::new();
        self.add_to(usage.keep(&record));
        if let Some(signal) = signal {
            usage.touch(signal);
        }
        if matches!(awaited, Awaited::Barrier) {
            usage.serialize(&self.0.barriers);
        }
        let ops = wait_ops(self.health(), &record, awaited);
        stream.enqueue(&usage, |backend, raw| {
            // SAFETY: `usage` keeps the words, and the watchdog ends every wait that has a record.
            let queued = ops.chunks(BATCH).try_for_each(|ops| unsafe { backend.word_ops(raw, ops) });
            // Some of it may be queued, so the ranks are out of step.
            queued.map_err(|error| self.fail(error))
        })
    }
}
