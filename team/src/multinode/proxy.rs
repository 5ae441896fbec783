//! The thread that carries streams' messages over a [`Transport`](crate::Transport), and spreads a failure.
//!
//! A stream copies what it sends into pinned memory, writes a request's number and waits. The proxy exchanges the
//! messages and lets the stream go, which then copies out what came. The number is all that a graph has to hold.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use symgpu_hal::extend::{ErrorState, Held, HostWords, Usage};
use symgpu_hal::internal::{Allocation, DeviceInternals, PlatformInternals, StreamInternals, ViewInternals};
use symgpu_hal::raw::{Role, Wait, WordOp};
use symgpu_hal::{Device, Error, Platform, Result, Stream, View};

use crate::control::health::Health;
use crate::errors::{decode, disagreement, encode};
use crate::multinode::transport::{Channel, Flight, Topic, first_under_way, silent};
use crate::multinode::{Message, Signature};

/// Pinned memory for each direction.
const STAGING_BYTES: usize = 16 << 20;
const NOTICE_BYTES: usize = 4096;
const IDLE_NAP: Duration = Duration::from_millis(1);
/// A transport moves data only while it is polled.
const BUSY_NAP: Duration = Duration::from_micros(50);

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

struct Leg {
    peer: usize,
    header: Header,
    staged: Range<usize>,
}

struct Request {
    sends: Vec<Leg>,
    receives: Vec<Leg>,
}

struct Trip {
    request: Arc<Request>,
    deadline: Duration,
    /// One for each receive, until it has been checked.
    headers: Vec<Option<Flight<Vec<u8>>>>,
    announcements: Vec<Flight<Arc<[u8]>>>,
    cargo: Vec<Flight<Arc<Allocation>>>,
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
    trip: Option<Trip>,
    notice: Option<Flight<Vec<u8>>>,
    /// `Some` once the others have been told of the failure, or have told of it.
    notices: Option<Vec<Flight<Arc<[u8]>>>>,
}

/// The thread owns nothing, so dropping this releases everything at once.
pub(crate) struct NetworkProxy {
    state: Arc<Mutex<Option<ProxyState>>>,
    words: HostWords,
    staging: Arc<Allocation>,
    /// The bytes of one message that one request takes. It is the same on all ranks.
    share: usize,
}

impl NetworkProxy {
    pub fn start(device: &Device, health: &Arc<Health>, channel: &Channel, size: usize) -> Result<Self> {
        channel.transport.require_threads()?;
        let share = (STAGING_BYTES / size / 256).max(1) * 256;
        let (words, staging) = (HostWords::new(device, 2)?, device.allocate_pinned(2 * size * share)?);
        let state = Arc::new(Mutex::new(Some(ProxyState {
            health: health.clone(),
            channel: channel.clone(),
            rank: health.name(health.rank),
            remote: (0..size).filter(|rank| !health.names.contains(rank)).collect(),
            words: words.clone(),
            staging: staging.clone(),
            requests: FxHashMap::default(),
            last_request: 0,
            trip: None,
            notice: None,
            notices: None,
        })));
        let (platform, served) = (device.platform().clone(), state.clone());
        device
            .platform()
            .host()
            .spawn(Role::Service("proxy"), Box::new(move || serve(&platform, &served)))?;
        Ok(Self { state, words, staging, share })
    }

    /// `submit` queues word operations, with what the team's waiting work needs and the request.
    pub fn exchange(
        &self,
        stream: &Stream,
        signature: Signature,
        [sends, receives]: [&[Message<'_>]; 2],
        submit: impl Fn(&Held<Arc<dyn Send + Sync>>, &[WordOp]) -> Result<()>,
    ) -> Result<()> {
        let staging = View::<u8>::new(&self.staging, self.staging.bytes);
        let longest = sends.iter().chain(receives).map(|message| message.data.len()).max().unwrap_or(0);
        for offset in (0..longest.max(1)).step_by(self.share) {
            let mut slots = (0..).step_by(self.share);
            let mut split = |messages| parts(messages, signature, offset..offset + self.share, &mut slots);
            let ((sends, outgoing), (receives, incoming)) = (split(sends)?, split(receives)?);
            for (leg, data) in sends.iter().zip(outgoing) {
                stream.copy_bytes(staging.slice(leg.staged.clone())?, data)?;
            }
            let request = Arc::new(Request { sends, receives });
            let (number, done) = (self.register(&request), self.words.address(DONE));
            let ops = [
                WordOp::Write(self.words.address(REQUEST), number),
                WordOp::WaitEqual(done, 1),
                WordOp::Write(done, 0),
            ];
            submit(&Held::new(stream.platform(), request.clone()), &ops)?;
            for (leg, data) in request.receives.iter().zip(incoming) {
                stream.copy_bytes(data, staging.slice(leg.staged.clone())?)?;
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
) -> Result<(Vec<Leg>, Vec<View<'a, u8>>)> {
    let due = messages.iter().filter(|message| window.start < message.data.len().max(1));
    let part = |(&Message { peer, data }, slot): (&Message<'a>, usize)| {
        let part = data.slice(window.start..window.end.min(data.len()))?;
        let header = Header { signature, bytes: data.len() as u64 };
        Ok((Leg { peer, header, staged: slot..slot + part.len() }, part))
    };
    due.zip(slots).map(part).collect()
}

impl Drop for NetworkProxy {
    fn drop(&mut self) {
        // A rank that fails often drops its team at once, and the other machines must still hear of it.
        let state = self.state.lock().take();
        state.into_iter().for_each(|mut state| state.spread_failure());
    }
}

fn serve(platform: &Platform, state: &Mutex<Option<ProxyState>>) {
    loop {
        let deadline = match &mut *state.lock() {
            None => return,
            Some(state) => state.keep_time(platform.now()),
        };
        let wait = match deadline {
            None => Wait::idle(&"a stream's messages", IDLE_NAP).spinning(BUSY_NAP),
            Some(deadline) => Wait::idle(&"another machine", BUSY_NAP).spinning(IDLE_NAP).until(deadline),
        };
        platform.host().wait(wait, &mut || state.lock().as_mut().is_none_or(ProxyState::advance));
    }
}

impl ProxyState {
    /// Starts the request that a stream has asked for, and returns the deadline of the one under way.
    fn keep_time(&mut self, now: Duration) -> Option<Duration> {
        let number = self.words.load(REQUEST);
        if number != 0 && self.trip.is_none() {
            self.words.store(REQUEST, 0);
            match self.health.check().and_then(|()| self.set_out(number, now)) {
                Ok(trip) => self.trip = Some(trip),
                Err(error) => self.give_up(error),
            }
        }
        let trip = self.trip.as_mut()?;
        if now < trip.deadline {
            return Some(trip.deadline);
        }
        let laggard = trip.laggard(&self.channel).map(|peer| peer.unwrap_or(self.rank));
        self.give_up(laggard.map_or_else(|error| error, |peer| silent(peer, self.health.timeout())));
        None
    }

    fn set_out(&self, number: u64, now: Duration) -> Result<Trip> {
        let request = self.requests.get(&number).and_then(Weak::upgrade);
        let request =
            request.ok_or_else(|| Error::invalid("a stream asked for messages that were never queued"))?;
        let expect =
            |leg: &Leg| self.channel.receive(leg.peer, Topic::Streams, size_of::<Header>()).map(Some);
        let headers = request.receives.iter().map(expect).collect::<Result<_>>()?;
        let (mut announcements, mut cargo) = (Vec::new(), Vec::new());
        for leg in &request.sends {
            announcements.push(self.channel.send(
                leg.peer,
                Topic::Streams,
                bytemuck::bytes_of(&leg.header).into(),
            )?);
            cargo.push(carry(&self.channel, &self.staging, leg, true)?);
        }
        Ok(Trip {
            request,
            deadline: now.saturating_add(self.health.timeout()),
            headers,
            announcements,
            cargo,
        })
    }

    /// Polls everything, and says whether something has changed.
    fn advance(&mut self) -> bool {
        let told = self.notices.is_some();
        if let Err(error) = self.listen() {
            self.health.fail(error);
        }
        self.spread_failure();
        if self.trip.is_none() {
            return self.words.load(REQUEST) != 0 || told != self.notices.is_some();
        }
        match self.travel().and_then(|over| if over { Ok(true) } else { self.health.check().map(|()| false) })
        {
            Ok(false) => return false,
            Ok(true) => self.release_stream(),
            Err(error) => self.give_up(error),
        }
        true
    }

    /// Whether the trip is over.
    fn travel(&mut self) -> Result<bool> {
        let Some(trip) = &mut self.trip else { return Ok(true) };
        for (leg, pending) in trip.request.receives.iter().zip(&mut trip.headers) {
            if let Some(flight) = pending
                && flight.has_landed(&self.channel)?
            {
                let theirs: Header = bytemuck::pod_read_unaligned(&flight.take().unwrap_or_default());
                let length = (theirs.bytes != leg.header.bytes).then_some(Signature::COUNT);
                if let Some(detail) = leg.header.signature.difference(&theirs.signature).or(length) {
                    return Err(disagreement(self.rank, Some(leg.peer), detail));
                }
                trip.cargo.push(carry(&self.channel, &self.staging, leg, false)?);
                *pending = None;
            }
        }
        Ok(trip.laggard(&self.channel)?.is_none())
    }

    fn give_up(&mut self, error: Error) {
        self.health.fail(error);
        self.spread_failure();
        self.release_stream();
    }

    fn release_stream(&mut self) {
        self.trip = None;
        self.words.store(DONE, 1);
    }

    /// Returns the failure that another machine has reported.
    fn listen(&mut self) -> Result<()> {
        if self.notice.is_none() {
            let sender = self.channel.probe(Topic::Failure)?;
            self.notice =
                sender.map(|peer| self.channel.receive(peer, Topic::Failure, NOTICE_BYTES)).transpose()?;
        }
        if let Some(flight) = &mut self.notice
            && flight.has_landed(&self.channel)?
        {
            let failure = decode((flight.peer, &flight.take().unwrap_or_default()));
            self.notice = None;
            self.notices.get_or_insert_default();
            return Err(failure?);
        }
        Ok(())
    }

    /// A machine that cannot be told finds out at its deadline.
    fn spread_failure(&mut self) {
        let Err(failure) = self.health.check() else { return };
        self.channel.transport.expect_strays();
        let notices = self.notices.get_or_insert_with(|| {
            let mut notice = encode(&failure).unwrap_or_default();
            notice.resize(NOTICE_BYTES, b' ');
            let notice = Arc::<[u8]>::from(notice);
            self.remote
                .iter()
                .filter_map(|&peer| self.channel.send(peer, Topic::Failure, notice.clone()).ok())
                .collect()
        });
        let _ = first_under_way(&self.channel, notices);
    }
}

impl Trip {
    fn laggard(&mut self, channel: &Channel) -> Result<Option<usize>> {
        let unannounced = self.headers.iter().flatten().next().map(|flight| flight.peer);
        Ok(unannounced
            .or(first_under_way(channel, &mut self.announcements)?)
            .or(first_under_way(channel, &mut self.cargo)?))
    }
}

fn carry(
    channel: &Channel,
    staging: &Arc<Allocation>,
    leg: &Leg,
    sends: bool,
) -> Result<Flight<Arc<Allocation>>> {
    let start = staging.host().ok_or_else(|| Error::unsupported("the host cannot see pinned memory"))?;
    let (address, len) = (staging.address + leg.staged.start as u64, leg.staged.len());
    if len > 0 {
        staging.platform.inspect(|inspector| match sends {
            true => inspector.host_read(address, len),
            false => inspector.host_write(address, len),
        });
    }
    // SAFETY: the range is in the staging memory, and its stream waits until the trip is over or the team has failed.
    unsafe {
        let bytes = NonNull::slice_from_raw_parts(start.add(leg.staged.start), len);
        channel.start(sends, (leg.peer, Topic::Streams), bytes, staging.clone())
    }
}
