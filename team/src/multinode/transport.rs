//! Messages between hosts on different machines, through a library that the program already runs.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use symgpu_hal::{Error, ErrorKind, Platform, Result};

/// Tagged messages between all ranks of a team to be, as MPI has them. See [`TeamOptions::join_over`].
///
/// No method blocks. Messages with one sender, receiver and tag match in order, and both ends give the same
/// length, which is never zero and below 2 GiB. A team on one machine uses it only on the joining thread.
///
/// # Safety
///
/// A request touches only its own range, and not after [`is_done`](Self::is_done) has returned `true` for it.
///
/// [`TeamOptions::join_over`]: crate::TeamOptions::join_over
pub unsafe trait Transport: Send + Sync + 'static {
    /// A short name, such as `MPI`.
    fn name(&self) -> &str;

    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// How many ranks take part.
    fn size(&self) -> usize;

    /// Whether messages may be started. It is polled first.
    fn is_ready(&self) -> Result<bool> {
        Ok(true)
    }

    /// Refuses, with what to do, if any thread may not call at any time.
    fn require_threads(&self) -> Result<()> {
        Ok(())
    }

    /// Starts to send, and returns the request's number.
    ///
    /// # Safety
    ///
    /// The range stays valid and unchanged until the request is done.
    unsafe fn send(&self, peer: usize, tag: u32, bytes: NonNull<[u8]>) -> Result<u64>;

    /// Starts to receive, and returns the request's number.
    ///
    /// # Safety
    ///
    /// The range stays valid, and nothing else uses it, until the request is done.
    unsafe fn receive(&self, peer: usize, tag: u32, bytes: NonNull<[u8]>) -> Result<u64>;

    /// Whether a request is done. After `true` it is not asked about again.
    fn is_done(&self, request: u64) -> Result<bool>;

    /// A rank whose message with this tag is waiting to be received.
    fn probe(&self, tag: u32) -> Result<Option<usize>>;

    /// Tells it that a team has failed, so that some messages may never be received, or come after it is dropped.
    fn expect_strays(&self) {}
}

/// What a team's messages are for. Each has a tag of its own.
#[derive(Clone, Copy)]
pub(crate) enum Topic {
    Hosts,
    Streams,
    Failure,
}

const TOPICS: u32 = 3;

/// One team's share of a transport.
#[derive(Clone)]
pub(crate) struct Channel {
    pub transport: Arc<dyn Transport>,
    /// The transport's number of each of the team's ranks.
    ranks: Arc<[usize]>,
    first_tag: u32,
    /// Above every tag that this rank has used.
    free_tag: Arc<AtomicU32>,
}

/// A message under way. Its memory is leaked if it never ends, as the transport may still touch it.
pub(crate) struct InFlight<M> {
    pub peer: usize,
    request: Option<u64>,
    memory: Option<M>,
}

impl<M> InFlight<M> {
    pub fn is_done(&mut self, channel: &Channel) -> Result<bool> {
        if let Some(request) = self.request
            && channel.transport.is_done(request)?
        {
            self.request = None;
        }
        Ok(self.request.is_none())
    }

    /// The memory, once it has completed.
    pub fn take(&mut self) -> Option<M> {
        self.memory.take_if(|_| self.request.is_none())
    }
}

impl<M> Drop for InFlight<M> {
    fn drop(&mut self) {
        if self.request.is_some() {
            std::mem::forget(self.memory.take());
        }
    }
}

impl Channel {
    pub fn new(transport: Arc<dyn Transport>) -> Self {
        let ranks = (0..transport.size()).collect();
        Self { transport, ranks, first_tag: 0, free_tag: Arc::new(AtomicU32::new(TOPICS)) }
    }

    pub(crate) fn free_tag(&self) -> u32 {
        self.free_tag.load(Ordering::Relaxed)
    }

    /// The channel of some of these ranks, with tags that are free on all of them.
    pub(crate) fn part(&self, ranks: &[usize], first_tag: u32) -> Self {
        self.free_tag.fetch_max(first_tag.saturating_add(TOPICS), Ordering::Relaxed);
        Self { ranks: ranks.iter().map(|&rank| self.ranks[rank]).collect(), first_tag, ..self.clone() }
    }

    /// # Safety
    ///
    /// `memory` keeps `bytes` valid, and nothing else uses them until the message has completed.
    pub(crate) unsafe fn start<M>(
        &self,
        sends: bool,
        (peer, topic): (usize, Topic),
        bytes: NonNull<[u8]>,
        memory: M,
    ) -> Result<InFlight<M>> {
        let (to, tag) = (self.ranks[peer], self.first_tag + topic as u32);
        // SAFETY: the message keeps `memory` until the request is done.
        let request = unsafe {
            match (bytes.is_empty(), sends) {
                (true, _) => None,
                (_, true) => Some(self.transport.send(to, tag, bytes)?),
                (_, false) => Some(self.transport.receive(to, tag, bytes)?),
            }
        };
        Ok(InFlight { peer, request, memory: Some(memory) })
    }

    pub(crate) fn send(&self, peer: usize, topic: Topic, bytes: Arc<[u8]>) -> Result<InFlight<Arc<[u8]>>> {
        // SAFETY: shared bytes never change.
        unsafe { self.start(true, (peer, topic), NonNull::from(&*bytes), bytes) }
    }

    pub(crate) fn receive(&self, peer: usize, topic: Topic, len: usize) -> Result<InFlight<Vec<u8>>> {
        let mut bytes = vec![0; len];
        // SAFETY: moving the vector leaves its elements where they are.
        unsafe { self.start(false, (peer, topic), NonNull::from(bytes.as_mut_slice()), bytes) }
    }

    pub(crate) fn probe(&self, topic: Topic) -> Result<Option<usize>> {
        let sender = self.transport.probe(self.first_tag + topic as u32)?;
        Ok(sender.and_then(|sender| self.ranks.iter().position(|&rank| rank == sender)))
    }

    /// Sends `mine` to each of `to`, and returns what comes from each peer of `from`, whose length is given.
    pub fn swap(
        &self,
        limit: &WaitLimit<'_>,
        mine: &[u8],
        to: &[usize],
        from: &[(usize, usize)],
    ) -> Result<Vec<Vec<u8>>> {
        let mine = Arc::<[u8]>::from(mine);
        let receives = from.iter().map(|&(peer, len)| self.receive(peer, Topic::Hosts, len));
        let mut receives = receives.collect::<Result<Vec<_>>>()?;
        let sends = to.iter().map(|&peer| self.send(peer, Topic::Hosts, mine.clone()));
        let mut sends = sends.collect::<Result<Vec<_>>>()?;
        let mut late_peer = None;
        let waited = limit.platform.wait_for(&"a rank on another machine", limit.timeout, || {
            let interrupted = (limit.interrupt)();
            late_peer = first_pending(self, &mut receives)?.or(first_pending(self, &mut sends)?);
            if late_peer.is_none() { Ok(Some(())) } else { interrupted.map(|()| None) }
        });
        waited.map_err(|error| match (error.kind(), error.rank(), late_peer) {
            (ErrorKind::Timeout, None, Some(peer)) => silent(peer, limit.timeout),
            _ => error,
        })?;
        Ok(receives.iter_mut().filter_map(InFlight::take).collect())
    }

    /// A bootstrap's all-gather, through rank 0.
    pub fn all_gather(&self, limit: &WaitLimit<'_>, bytes: &[u8]) -> Result<Vec<u8>> {
        let (rank, size) = (self.transport.rank(), self.ranks.len());
        if rank != 0 {
            return Ok(self.swap(limit, bytes, &[0], &[(0, bytes.len() * size)])?.concat());
        }
        let others: Vec<_> = (1..size).collect();
        let from: Vec<_> = others.iter().map(|&peer| (peer, bytes.len())).collect();
        let all = [bytes, &self.swap(limit, &[], &[], &from)?.concat()].concat();
        self.swap(limit, &all, &others, &[]).map(|_| all)
    }
}

/// How long a host waits for another machine.
pub(crate) struct WaitLimit<'a> {
    pub platform: &'a Platform,
    pub timeout: Duration,
    pub interrupt: &'a (dyn Fn() -> Result<()> + Sync),
}

/// Polls every message, and returns the peer of the first that has not completed.
pub(crate) fn first_pending<M>(channel: &Channel, messages: &mut [InFlight<M>]) -> Result<Option<usize>> {
    let mut first = None;
    for message in messages {
        if !message.is_done(channel)? {
            first = first.or(Some(message.peer));
        }
    }
    Ok(first)
}

pub(crate) fn silent(peer: usize, timeout: Duration) -> Error {
    let cause = format!(
        "timed out after {timeout:?} waiting for rank {peer} or its machine; make the same collective calls on all \
         ranks, or raise the team's timeout"
    );
    Error::new(ErrorKind::Timeout, cause).with_rank(peer)
}
