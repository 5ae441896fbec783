//! The thread that carries streams' messages over a [`Transport`](crate::Transport), and broadcasts a failure.
//!
//! A stream copies what it sends into pinned memory, writes a request's number and waits. The proxy exchanges the
//! messages and lets the stream go, which then copies out what came. A graph replays the same number, so it needs nothing else.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use symgpu_hal::extend::{Held, HostWords, Usage};
use symgpu_hal::internal::{Allocation, DeviceInternals, PlatformInternals, StreamInternals, ViewInternals};
use symgpu_hal::raw::{Role, Wait, WordOp};
use symgpu_hal::{Device, Error, Platform, Result, Stream, View};

use crate::control::health::Health;
use crate::errors::{decode, disagreement, encode};
use crate::multinode::transport::{Channel, InFlight, Topic, first_pending, silent};
use crate::multinode::{Message, Signature};

/// Pinned memory for each direction.
const STAGING_BYTES: usize = 16 << 20;
const FAILURE_BYTES: usize = 4096;
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// A transport moves data only while it is polled.
const BUSY_POLL_INTERVAL: Duration = Duration::from_micros(50);

// The words that streams and the proxy share.
const REQUEST: usize = 0;
const DONE: usize = 1;

/// Goes ahead of each part of a message, so that a receiver never takes what it does not expect.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    signature: Signature,
    /// Of the whole message.
    bytes: u64,
}

/// The part of one message that one request moves.
struct Chunk {
    peer: usize,
    header: Header,
    staged: Range<usize>,
}

struct Request {
    sends: Vec<Chunk>,
    receives: Vec<Chunk>,
    /// In place of the rank's timeout.
    timeout: Option<Duration>,
}

/// A request that the transport is working on.
struct Transfer {
    request: Arc<Request>,
    deadline: Duration,
    /// One for each receive, until it has been checked.
    headers: Vec<Option<InFlight<Vec<u8>>>>,
    sent_headers: Vec<InFlight<Arc<[u8]>>>,
    payloads: Vec<InFlight<Arc<Allocation>>>,
}

struct ProxyState {
    health: Arc<Health>,
    channel: Channel,
    rank: usize,
    /// The ranks that do not share this one's status word.
    remote: Vec<usize>,
    words: HostWords,
    staging: Arc<Allocation>,
    requests: FxHashMap<u64, Weak<Request>>,
    last_request: u64,
    transfer: Option<Transfer>,
    incoming_failure: Option<InFlight<Vec<u8>>>,
    /// `Some` once the others have been told of the failure, or have told of it.
    outgoing_failures: Option<Vec<InFlight<Arc<[u8]>>>>,
}

/// The thread owns nothing, so dropping this releases everything at once.
pub(crate) struct NetworkProxy {
    state: Arc<Mutex<Option<ProxyState>>>,
    words: HostWords,
    staging: Arc<Allocation>,
    /// The bytes of one message that one request takes. It is the same on all ranks.
    chunk_bytes: usize,
}

impl NetworkProxy {
    pub fn start(device: &Device, health: &Arc<Health>, channel: &Channel, size: usize) -> Result<Self> {
        channel.transport.require_threads()?;
        let chunk_bytes = (STAGING_BYTES / size / 256).max(1) * 256;
        let (words, staging) = (HostWords::new(device, 2)?, device.allocate_pinned(2 * size * chunk_bytes)?);
        let state = Arc::new(Mutex::new(Some(ProxyState {
            health: health.clone(),
            channel: channel.clone(),
            rank: health.name(health.rank),
            remote: (0..size).filter(|rank| !health.names.contains(rank)).collect(),
            words: words.clone(),
            staging: staging.clone(),
            requests: FxHashMap::default(),
            last_request: 0,
            transfer: None,
            incoming_failure: None,
            outgoing_failures: None,
        })));
        let (platform, served) = (device.platform().clone(), state.clone());
        device
            .platform()
            .host()
            .spawn(Role::Service("network proxy"), Box::new(move || serve(&platform, &served)))?;
        Ok(Self { state, words, staging, chunk_bytes })
    }

    /// `submit` queues word operations, with what the team's waiting work needs and the request.
    pub fn exchange(
        &self,
        stream: &Stream,
        signature: Signature,
        timeout: Option<Duration>,
        [sends, receives]: [&[Message<'_>]; 2],
        submit: impl Fn(&Held<Arc<dyn Send + Sync>>, &[WordOp]) -> Result<()>,
    ) -> Result<()> {
        let staging = View::<u8>::new(&self.staging, self.staging.bytes);
        let longest = sends.iter().chain(receives).map(|message| message.data.len()).max().unwrap_or(0);
        for offset in (0..longest.max(1)).step_by(self.chunk_bytes) {
            let mut slots = (0..).step_by(self.chunk_bytes);
            let mut split =
                |messages| parts(messages, signature, offset..offset + self.chunk_bytes, &mut slots);
            let ((sends, outgoing), (receives, incoming)) = (split(sends)?, split(receives)?);
            for (chunk, data) in sends.iter().zip(outgoing) {
                stream.copy_bytes(staging.slice(chunk.staged.clone())?, data)?;
            }
            let request = Arc::new(Request { sends, receives, timeout });
            let (number, done) = (self.register(&request), self.words.address(DONE));
            let ops = [
                WordOp::Write(self.words.address(REQUEST), number),
                WordOp::WaitEqual(done, 1),
                WordOp::Write(done, 0),
            ];
            submit(&Held::new(stream.platform(), request.clone()), &ops)?;
            for (chunk, data) in request.receives.iter().zip(incoming) {
                stream.copy_bytes(data, staging.slice(chunk.staged.clone())?)?;
            }
        }
        Ok(())
    }

    pub fn add_to<'a>(&'a self, usage: &mut Usage<'a>) {
        self.words.add_to(usage);
    }

    fn register(&self, request: &Arc<Request>) -> u64 {
        self.state.lock().as_mut().map_or(0, |state| {
            state.last_request += 1;
            if state.last_request.is_multiple_of(256) {
                state.requests.retain(|_, request| request.strong_count() > 0);
            }
            state.requests.insert(state.last_request, Arc::downgrade(request));
            state.last_request
        })
    }
}

/// What falls in `window` of each message. An empty message has a part in the first window.
fn parts<'a>(
    messages: &[Message<'a>],
    signature: Signature,
    window: Range<usize>,
    slots: impl Iterator<Item = usize>,
) -> Result<(Vec<Chunk>, Vec<View<'a, u8>>)> {
    let due = messages.iter().filter(|message| window.start < message.data.len().max(1));
    let part = |(&Message { peer, data }, slot): (&Message<'a>, usize)| {
        let part = data.slice(window.start..window.end.min(data.len()))?;
        let header = Header { signature, bytes: data.len() as u64 };
        Ok((Chunk { peer, header, staged: slot..slot + part.len() }, part))
    };
    due.zip(slots).map(part).collect()
}

impl Drop for NetworkProxy {
    fn drop(&mut self) {
        // A rank that fails often drops its team at once, and the other machines must still hear of it.
        let state = self.state.lock().take();
        state.into_iter().for_each(|mut state| state.broadcast_failure());
    }
}

fn serve(platform: &Platform, state: &Mutex<Option<ProxyState>>) {
    loop {
        let deadline = match &mut *state.lock() {
            None => return,
            Some(state) => state.start_or_expire(platform.now()),
        };
        let wait = match deadline {
            None => Wait::idle(&"a stream's messages", IDLE_POLL_INTERVAL).spinning(BUSY_POLL_INTERVAL),
            Some(deadline) => Wait::idle(&"another machine", BUSY_POLL_INTERVAL)
                .spinning(IDLE_POLL_INTERVAL)
                .until(deadline),
        };
        platform.host().wait(wait, &mut || state.lock().as_mut().is_none_or(ProxyState::advance));
    }
}

impl ProxyState {
    /// Starts the request that a stream has asked for, and returns the deadline of the one under way.
    fn start_or_expire(&mut self, now: Duration) -> Option<Duration> {
        let number = self.words.load(REQUEST);
        if number != 0 && self.transfer.is_none() {
            self.words.store(REQUEST, 0);
            match self.health.peek().and_then(|()| self.start_transfer(number, now)) {
                Ok(transfer) => self.transfer = Some(transfer),
                Err(error) => self.give_up(error),
            }
        }
        let transfer = self.transfer.as_mut()?;
        if now < transfer.deadline {
            return Some(transfer.deadline);
        }
        let timeout = transfer.request.timeout.unwrap_or(self.health.rank_timeout());
        let late_peer = transfer.late_peer(&self.channel).map(|peer| peer.unwrap_or(self.rank));
        self.give_up(late_peer.map_or_else(|error| error, |peer| silent(peer, timeout)));
        None
    }

    fn start_transfer(&self, number: u64, now: Duration) -> Result<Transfer> {
        let request = self.requests.get(&number).and_then(Weak::upgrade);
        let request =
            request.ok_or_else(|| Error::invalid("a stream asked for messages that were never queued"))?;
        let expect =
            |chunk: &Chunk| self.channel.receive(chunk.peer, Topic::Streams, size_of::<Header>()).map(Some);
        let headers = request.receives.iter().map(expect).collect::<Result<_>>()?;
        let (mut sent_headers, mut payloads) = (Vec::new(), Vec::new());
        for chunk in &request.sends {
            sent_headers.push(self.channel.send(
                chunk.peer,
                Topic::Streams,
                bytemuck::bytes_of(&chunk.header).into(),
            )?);
            payloads.push(start_payload(&self.channel, &self.staging, chunk, true)?);
        }
        Ok(Transfer {
            deadline: now.saturating_add(request.timeout.unwrap_or(self.health.rank_timeout())),
            request,
            headers,
            sent_headers,
            payloads,
        })
    }

    /// Polls everything, and says whether something has changed.
    fn advance(&mut self) -> bool {
        let told = self.outgoing_failures.is_some();
        if let Err(error) = self.receive_failure() {
            self.health.fail_in_background(error);
        }
        self.broadcast_failure();
        if self.transfer.is_none() {
            return self.words.load(REQUEST) != 0 || told != self.outgoing_failures.is_some();
        }
        match self
            .poll_transfer()
            .and_then(|over| if over { Ok(true) } else { self.health.peek().map(|()| false) })
        {
            Ok(false) => return false,
            Ok(true) => self.release_stream(),
            Err(error) => self.give_up(error),
        }
        true
    }

    /// Whether the transfer is over.
    fn poll_transfer(&mut self) -> Result<bool> {
        let Some(transfer) = &mut self.transfer else { return Ok(true) };
        for (chunk, pending) in transfer.request.receives.iter().zip(&mut transfer.headers) {
            if let Some(message) = pending
                && message.is_done(&self.channel)?
            {
                let theirs: Header = bytemuck::pod_read_unaligned(&message.take().unwrap_or_default());
                let length = (theirs.bytes != chunk.header.bytes).then_some(Signature::COUNT);
                if let Some(detail) = chunk.header.signature.difference(&theirs.signature).or(length) {
                    return Err(disagreement(self.rank, Some(chunk.peer), detail));
                }
                transfer.payloads.push(start_payload(&self.channel, &self.staging, chunk, false)?);
                *pending = None;
            }
        }
        Ok(transfer.late_peer(&self.channel)?.is_none())
    }

    fn give_up(&mut self, error: Error) {
        self.health.fail_in_background(error);
        self.broadcast_failure();
        self.release_stream();
    }

    fn release_stream(&mut self) {
        self.transfer = None;
        self.words.store(DONE, 1);
    }

    /// Returns the failure that another machine has reported.
    fn receive_failure(&mut self) -> Result<()> {
        if self.incoming_failure.is_none() {
            let sender = self.channel.probe(Topic::Failure)?;
            self.incoming_failure =
                sender.map(|peer| self.channel.receive(peer, Topic::Failure, FAILURE_BYTES)).transpose()?;
        }
        if let Some(message) = &mut self.incoming_failure
            && message.is_done(&self.channel)?
        {
            let failure = decode((message.peer, &message.take().unwrap_or_default()));
            self.incoming_failure = None;
            self.outgoing_failures.get_or_insert_default();
            return Err(failure?);
        }
        Ok(())
    }

    /// A machine that cannot be told finds out at its deadline.
    fn broadcast_failure(&mut self) {
        let Err(failure) = self.health.peek() else { return };
        self.channel.transport.expect_strays();
        let outgoing_failures = self.outgoing_failures.get_or_insert_with(|| {
            let mut bytes = encode(&failure).unwrap_or_default();
            bytes.resize(FAILURE_BYTES, b' ');
            let bytes = Arc::<[u8]>::from(bytes);
            self.remote
                .iter()
                .filter_map(|&peer| self.channel.send(peer, Topic::Failure, bytes.clone()).ok())
                .collect()
        });
        let _ = first_pending(&self.channel, outgoing_failures);
    }
}

impl Transfer {
    fn late_peer(&mut self, channel: &Channel) -> Result<Option<usize>> {
        let without_header = self.headers.iter().flatten().next().map(|message| message.peer);
        Ok(without_header
            .or(first_pending(channel, &mut self.sent_headers)?)
            .or(first_pending(channel, &mut self.payloads)?))
    }
}

fn start_payload(
    channel: &Channel,
    staging: &Arc<Allocation>,
    chunk: &Chunk,
    sends: bool,
) -> Result<InFlight<Arc<Allocation>>> {
    let start = staging.host().ok_or_else(|| Error::unsupported("the host cannot see pinned memory"))?;
    let (address, len) = (staging.address + chunk.staged.start as u64, chunk.staged.len());
    if len > 0 {
        staging.platform.inspect(|inspector| match sends {
            true => inspector.host_read(address, len),
            false => inspector.host_write(address, len),
        });
    }
    // SAFETY: the range is in the staging memory, and its stream waits until the transfer is over or the team has failed.
    unsafe {
        let bytes = NonNull::slice_from_raw_parts(start.add(chunk.staged.start), len);
        channel.start(sends, (chunk.peer, Topic::Streams), bytes, staging.clone())
    }
}
