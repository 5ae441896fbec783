//! NCCL or RCCL as the engine between machines, with the deadline that they lack.
//!
//! A stream sets a pinned word while it is inside an exchange. A guard thread marks the word, as the watchdog marks
//! its wait records, and aborts the network once the mark has stayed for the team's timeout or the team has failed.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use symgpu_hal::extend::{ErrorState, Held, HostWords, Usage};
use symgpu_hal::internal::{
    EventInternals, HostWordsInternals, PlatformInternals, StreamInternals, log_failure,
};
use symgpu_hal::raw::{Backend, RawMessage, RawNetwork, Release, Role, Wait, WordOp};
use symgpu_hal::{AsView, Buffer, Device, Error, ErrorKind, Platform, Result, Stream};

use crate::control::health::Health;
use crate::multinode::Message;
use crate::multinode::transport::WaitLimit;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

const OUTSIDE: u64 = 0;
const INSIDE: u64 = 1;
const SEEN: u64 = 2;
/// From this bit up, the word holds the exchange's own timeout in milliseconds, or 0 for the rank's.
const TIMEOUT_SHIFT: u32 = 2;

/// An open network.
pub(crate) struct Vendor(Held<Arc<Network>>);

struct Network {
    platform: Platform,
    raw: RawNetwork,
    health: Arc<Health>,
    word: HostWords,
    /// An empty message travels as a byte, so that it still waits: one to send, and one to receive from each rank.
    dummy_bytes: Buffer<u8>,
}

impl Vendor {
    /// Starts to create the library's communicator. [`await_ready`](Self::await_ready) waits for it.
    pub fn open(device: &Device, health: &Arc<Health>, id: &[u8], size: usize) -> Result<Self> {
        let platform = device.platform().clone();
        let (word, dummy_bytes) = (HostWords::new(device, 1)?, device.alloc(size + 1)?);
        let raw = platform.backend().open_network(device.ordinal(), id, health.name(health.rank), size)?;
        let network =
            Arc::new(Network { platform: platform.clone(), raw, health: health.clone(), word, dummy_bytes });
        let (guarded, served) = (Arc::downgrade(&network), platform.clone());
        platform.host().spawn(Role::Service("network"), Box::new(move || guard(&served, &guarded)))?;
        Ok(Self(Held::new(&platform, network)))
    }

    pub fn await_ready(&self) -> Result<()> {
        let Network { platform, health, .. } = &**self.0;
        platform.wait_for(&"the network engine to reach the other machines", health.timeout(), || {
            health.check()?;
            Ok(self.0.poll()?.then_some(()))
        })
    }

    /// `depend` adds what the team's waiting work needs.
    pub fn exchange<'a>(
        &'a self,
        stream: &Stream,
        [sends, receives]: [&[Message<'a>]; 2],
        depend: impl FnOnce(&mut Usage<'a>),
    ) -> Result<()> {
        let network = &**self.0;
        let mut usage = Usage::new();
        depend(usage.keep(&self.0));
        for message in sends.iter().chain(receives) {
            usage.touch(message.data);
        }
        let raw = |messages: &[Message<'_>], dummy_offset: fn(usize) -> usize| -> Vec<_> {
            let raw = |&Message { peer, data }: &Message<'_>| match data.len() {
                0 => RawMessage {
                    peer,
                    address: network.dummy_bytes.view().address() + dummy_offset(peer) as u64,
                    bytes: 1,
                },
                bytes => RawMessage { peer, address: data.address(), bytes },
            };
            messages.iter().map(raw).collect()
        };
        let (sends, receives) = (raw(sends, |_| 0), raw(receives, |peer| peer + 1));
        let set_word = |state| [WordOp::Write(network.word.address(0), state)];
        let milliseconds =
            |timeout: Duration| timeout.as_millis().clamp(1, (u64::MAX >> TIMEOUT_SHIFT).into()) as u64;
        let inside = INSIDE | network.health.scoped_timeout().map_or(0, milliseconds) << TIMEOUT_SHIFT;
        let queue = || {
            // SAFETY: `usage` keeps the network, its word and the messages, and the guard ends the wait.
            stream.enqueue(&usage, |backend, stream| unsafe {
                backend.word_ops(stream, &set_word(inside))?;
                backend.exchange(network.raw, stream, &sends, &receives)
            })?;
            self.await_ready()?;
            // SAFETY: as above. The engine's work is only now sure to be ahead of this, so the usage is noted again.
            stream.enqueue(&usage, |backend, stream| unsafe { backend.word_ops(stream, &set_word(OUTSIDE)) })
        };
        queue().inspect_err(|error| {
            // The engine may yet queue its work, unless it is stopped.
            network.health.fail(error.clone());
            network.abort();
            stream.keep_for_queued(&usage);
        })
    }

    /// As `Channel::swap`, through device memory and a stream that has no other work.
    pub fn swap(
        &self,
        limit: &WaitLimit<'_>,
        stream: &Stream,
        mine: &[u8],
        from: &[(usize, usize)],
    ) -> Result<Vec<Vec<u8>>> {
        let outbox = stream.upload(mine)?;
        let inboxes = from.iter().map(|&(_, len)| stream.alloc::<u8>(len)).collect::<Result<Vec<_>>>()?;
        let sends: Vec<_> = from.iter().map(|&(peer, _)| Message { peer, data: outbox.view() }).collect();
        let receives: Vec<_> = from
            .iter()
            .zip(&inboxes)
            .map(|(&(peer, _), inbox)| Message { peer, data: inbox.view() })
            .collect();
        self.exchange(stream, [&sends, &receives], |usage| _ = usage.may_wait())?;
        let done = stream.record()?;
        limit.platform.wait_for(&"the ranks on other machines", limit.timeout, || {
            // An aborted exchange ends too, so look for a failure after the event, not before.
            let reached = done.poll()?;
            (limit.interrupt)().map(|()| reached.then_some(()))
        })?;
        inboxes.iter().map(|inbox| stream.download(inbox)).collect()
    }
}

impl Network {
    fn word(&self) -> &AtomicU64 {
        &self.word.atomics()[0]
    }

    fn poll(&self) -> Result<bool> {
        // SAFETY: it is open until the drop.
        unsafe { self.platform.backend().poll_network(self.raw) }
    }

    fn abort(&self) {
        // SAFETY: it is open until the drop.
        log_failure(unsafe { self.platform.backend().abort_network(self.raw) });
    }

    /// Fails the team if the exchange under way has failed or stalled. `since` is when it was first seen.
    fn inspect(&self, since: &mut Duration) {
        let now = self.platform.now();
        let mark = |word| (word != OUTSIDE).then_some(word | SEEN);
        let Ok(word) = self.word().fetch_update(Ordering::AcqRel, Ordering::Acquire, mark) else { return };
        if word & SEEN == 0 {
            *since = now;
            return;
        }
        let timeout = match word >> TIMEOUT_SHIFT {
            0 => self.health.rank_timeout(),
            milliseconds => Duration::from_millis(milliseconds),
        };
        let stalled = (now - *since >= timeout).then(|| {
            let rank = self.health.name(self.health.rank);
            Error::new(
                ErrorKind::Timeout,
                format!("rank {rank} timed out waiting for another machine on a stream"),
            )
        });
        self.poll().err().or(stalled).map(|error| self.health.fail_in_background(error));
    }
}

fn guard(platform: &Platform, network: &Weak<Network>) {
    let mut since = Duration::ZERO;
    while let Some(network) = network.upgrade() {
        network.inspect(&mut since);
        if network.health.has_failed() {
            return network.abort();
        }
        drop(network);
        platform.host().wait(
            Wait::idle(&"the network engine", POLL_INTERVAL).until(platform.now() + POLL_INTERVAL),
            &mut || false,
        );
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let raw = self.raw;
        // SAFETY: work and graphs that use the network keep this.
        let close = move |backend: &dyn Backend| unsafe { backend.close_network(raw) };
        self.platform.release(Release::Network, raw.device, close);
    }
}
