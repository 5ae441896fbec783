//! What a library of kernels needs of a team.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use symgpu_hal::extend::{ErrorState, Serial, SymmetricHandle, Usage};
use symgpu_hal::internal::{PlatformInternals, StreamInternals, ViewInternals};
use symgpu_hal::raw::Address;
use symgpu_hal::{Error, Result, Stream, View};

use crate::control::health::Health;
use crate::heap::buffer::{Block, Located};
use crate::heap::segment::Segment;
use crate::multinode::{Hosts, Message, Signature};
use crate::team::handle::Team;

/// `symgpu::Team` of the device header. See [`Team::handle`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TeamHandle {
    rank: u32,
    size: u32,
    timeout_ns: u64,
    status: Address,
    state: SymmetricHandle,
}

impl TeamHandle {
    #[inline]
    pub(crate) fn new(health: &Health, state: &Segment) -> Self {
        Self {
            rank: health.rank as u32,
            size: health.control.size as u32,
            timeout_ns: health.kernel_timeout(),
            status: health.control.status().address,
            state: state.handle(state.local()),
        }
    }
}

/// For libraries of kernels. See [`extend`](crate::extend).
impl Team {
    /// This machine's ranks as a kernel sees them, for a struct of arguments. The launch needs [`add_to`](Self::add_to) too.
    #[inline]
    pub fn handle(&self) -> TeamHandle {
        TeamHandle::new(self.health(), &self.0.heap.membership.state)
    }

    /// Notes that a piece of work may wait for the team's other ranks.
    ///
    /// The work is refused once the team has failed, and whoever waits for it gets the failure.
    #[inline]
    pub fn add_to<'a>(&'a self, usage: &mut Usage<'a>) {
        usage.keep(&self.0.heap.membership).depend_on(&self.0.error_state).may_wait();
    }

    /// What work depends on that needs the team and waits for nobody.
    #[inline]
    pub fn error_state(&self) -> &Arc<dyn ErrorState> {
        &self.0.error_state
    }

    /// Keeps this rank's barriers in order across streams.
    #[inline]
    pub fn barrier_order(&self) -> &Serial {
        &self.0.barriers
    }

    /// Refuses a rank that the team does not have.
    #[inline]
    pub fn require_rank(&self, rank: usize) -> Result<()> {
        if rank < self.size() {
            return Ok(());
        }
        Err(Error::invalid(format!("there is no rank {rank}: the team has ranks 0 to {}", self.size() - 1)))
    }

    /// Refuses a stream that is not on this rank's device.
    #[inline]
    pub fn require_stream(&self, stream: &Stream) -> Result<()> {
        if stream.device() == self.device() {
            return Ok(());
        }
        self.platform().require_same(stream.platform())?;
        Err(Error::invalid(format!(
            "the stream is on device {} and this rank on device {}; make the stream on Team::device",
            stream.device().ordinal(),
            self.device().ordinal()
        )))
    }

    /// Whether collectives compare their arguments across ranks. See [`crate::TeamOptions::checked`].
    #[inline]
    pub fn is_checked(&self) -> bool {
        self.1.as_ref().map_or(self.0.checked, |multi_node| multi_node.checked)
    }

    /// Where `view` lies, if it is in this team's heap, or is a range of a registered buffer that every rank has.
    #[inline]
    pub fn locate<T: Pod>(&self, view: View<'_, T>) -> Option<Located> {
        let block = view.allocation().owner::<Block>().filter(|block| self.0.heap.owns(block))?;
        let (segment, address) = (&block.segment, view.address());
        if let Some(registration) = segment.registration() {
            let end = (address - segment.local()) as usize + view.size_in_bytes();
            registration.sizes.iter().all(|&bytes| end <= bytes).then_some(())?;
        }
        let id = block.place.map_or(0, |place| place + (address - view.allocation().address));
        let multicast = segment.attachment().map(|attached| attached.multicast + (address - segment.local()));
        Some(Located { handle: segment.handle(address), id, multicast })
    }

    /// Queues messages through the engine between machines, which all progress together. It can be captured.
    ///
    /// Each direction has at most one message for each peer, and none for this rank. An empty message still waits
    /// for its peer. A rank's exchanges run in the order of the calls, whichever streams they are on.
    ///
    /// # Safety
    ///
    /// The host holds no slice of a pinned buffer that receives.
    #[track_caller]
    pub unsafe fn exchange(
        &self,
        stream: &Stream,
        signature: Signature,
        sends: &[Message<'_>],
        receives: &[Message<'_>],
    ) -> Result<()> {
        self.platform().call("Team::exchange", || {
            self.require_stream(stream)?;
            let held = self
                .1
                .as_ref()
                .ok_or_else(|| Error::invalid("the team is on one machine, and has no engine"))?;
            for messages in [sends, receives] {
                let mut peers: Vec<_> =
                    messages.iter().map(|message| message.peer).chain([self.rank()]).collect();
                peers.iter().try_for_each(|&peer| self.require_rank(peer))?;
                peers.sort_unstable();
                if peers.windows(2).any(|pair| pair[0] == pair[1]) {
                    return Err(Error::invalid(
                        "an exchange has at most one message each way for each other rank",
                    ));
                }
            }
            // Also checks the buffers before anything is queued.
            let take_turn = || {
                let mut usage = Usage::new();
                self.add_to(usage.keep(held).serialize(&held.serial));
                sends.iter().chain(receives).for_each(|message| _ = usage.touch(message.data));
                stream.enqueue(&usage, |_, _| Ok(()))
            };
            take_turn()?;
            let queued = match (&held.streams, &held.hosts) {
                _ if sends.is_empty() && receives.is_empty() => Ok(()),
                (Some(vendor), _) | (None, Hosts::Vendor(vendor, _)) => {
                    vendor.exchange(stream, [sends, receives], |usage| self.add_to(usage))
                }
                (None, Hosts::Transport(_, proxy)) => {
                    proxy.exchange(
                        stream,
                        signature,
                        self.health().scoped_timeout(),
                        [sends, receives],
                        |request, ops| {
                            let mut usage = Usage::new();
                            // A team that fails meanwhile refuses the closing turn, so each wait keeps the proxy itself.
                            self.add_to(usage.keep(request).keep(held));
                            proxy.add_to(&mut usage);
                            // SAFETY: `usage` keeps the words, and the proxy ends the wait within the team's deadline.
                            stream.enqueue(&usage, |backend, stream| unsafe { backend.word_ops(stream, ops) })
                        },
                    )
                }
            };
            queued.and_then(|()| take_turn()).map_err(|error| self.fail(error))
        })
    }

    /// Whether [`exchange`](Self::exchange) compares signatures.
    pub fn compares_signatures(&self) -> bool {
        self.1.as_ref().is_some_and(|multi_node| multi_node.streams.is_none())
    }
}
