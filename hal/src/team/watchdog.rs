//! The thread that notices dead processes, and gives stream waits their deadline.
//!
//! A stream puts up a sign in pinned memory before it waits, and takes it down afterwards. The watchdog marks each
//! sign that it sees, so one that still bears the mark has been up ever since. Once the team has failed, it ends
//! every wait that has a sign up.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::agreement::Board;
use super::control::{Lane, Standing};
use super::gates::{EMPTY, FULL};
use super::health::{Health, died, left, timed_out};
use super::member::Roster;
use super::mesh::Mesh;
use super::segment::Segment;
use crate::lifetime::{Fate, Held, Usage, log_failure};
use crate::memory::allocation::Allocation;
use crate::memory::pool::Space;
use crate::raw::{Address, RawStream, Role, Wait, WordOp};
use crate::{Error, ErrorKind, Platform, Result, Stream};

const NAP: Duration = Duration::from_millis(10);
/// How soon a wait is ended again, if somebody has changed its word before the stream looked.
const RETRY: Duration = Duration::from_millis(2);
const SIGNS_PER_PAGE: usize = 256;
const SEEN: u64 = 4;

/// What a stream waits for.
#[derive(Clone, Copy)]
pub(super) enum Awaited {
    Barrier,
    /// This peer to take the previous post.
    Room(usize),
    Post(usize),
    Signal {
        address: Address,
        value: u64,
    },
}

impl Awaited {
    /// Never zero, and with the bit for [`SEEN`] clear.
    fn encode(self) -> u64 {
        match self {
            Self::Barrier => 1,
            Self::Room(peer) => (peer as u64) << 3 | 2,
            Self::Post(peer) => (peer as u64) << 3 | 3,
            Self::Signal { address, .. } => address,
        }
    }

    fn decode(word: u64, value: u64) -> Self {
        match word & 3 {
            1 => Self::Barrier,
            2 => Self::Room((word >> 3) as usize),
            3 => Self::Post((word >> 3) as usize),
            _ => Self::Signal { address: word & !7, value },
        }
    }
}

/// Two words: what is awaited, and the value that would end a wait for a signal.
#[derive(Clone)]
pub(super) struct Sign {
    page: Arc<Allocation>,
    index: usize,
}

impl Sign {
    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the page holds this sign, and the host only uses it atomically.
        let words = |start: std::ptr::NonNull<u8>| unsafe {
            std::slice::from_raw_parts(start.as_ptr().cast::<AtomicU64>().add(2 * self.index), 2)
        };
        self.page.host().map_or(&[], words)
    }

    fn address(&self) -> Address {
        self.page.address + 16 * self.index as u64
    }

    fn read(&self) -> u64 {
        self.words()[0].load(Ordering::Acquire)
    }

    fn awaited(&self, word: u64) -> Awaited {
        Awaited::decode(word, self.words()[1].load(Ordering::Acquire))
    }

    pub fn put_up(&self, awaited: Awaited) -> impl Iterator<Item = WordOp> + use<> {
        let value = match awaited {
            Awaited::Signal { value, .. } => Some(WordOp::Write(self.address() + 8, value)),
            _ => None,
        };
        value.into_iter().chain([WordOp::Write(self.address(), awaited.encode())])
    }

    pub fn take_down(&self) -> WordOp {
        WordOp::Write(self.address(), 0)
    }
}

/// A sign that one stream, or one wait of a graph, has to itself.
pub(super) type Lease = Held<Arc<Sign>>;

struct Post {
    sign: Arc<Sign>,
    /// When the sign was marked, or its wait last ended.
    since: Duration,
    ended: bool,
}

struct Beat {
    health: Arc<Health>,
    roster: Arc<Roster>,
    mesh: Arc<Mesh>,
    service: Arc<Stream>,
    segments: Vec<Weak<Segment>>,
    posts: Vec<Post>,
    leases: FxHashMap<RawStream, Lease>,
    hung_up: Vec<bool>,
}

/// The thread owns nothing, so dropping this releases everything at once.
pub(super) struct Watchdog(Arc<Mutex<Option<Beat>>>);

impl Watchdog {
    /// Threads whose kernels spin need none: they cannot die alone, and their kernels keep their own deadlines.
    pub fn start(board: &Board, service: &Arc<Stream>, may_spin: bool) -> Result<Self> {
        if may_spin && board.roster.is_one_process() {
            return Ok(Self(Arc::default()));
        }
        let watchdog = Self(Arc::new(Mutex::new(Some(Beat {
            health: board.health.clone(),
            roster: board.roster.clone(),
            mesh: board.mesh.clone(),
            service: service.clone(),
            segments: Vec::new(),
            posts: Vec::new(),
            leases: FxHashMap::default(),
            hung_up: vec![false; board.roster.members.len()],
        }))));
        let (platform, beat) = (service.platform().clone(), watchdog.0.clone());
        service
            .platform()
            .host()
            .spawn(Role::Service("watchdog"), Box::new(move || patrol(&platform, &beat)))?;
        Ok(watchdog)
    }

    /// Makes known a segment that may hold signals.
    pub fn learn(&self, segment: &Arc<Segment>) {
        if let Some(beat) = &mut *self.0.lock() {
            beat.segments.retain(|segment| segment.strong_count() > 0);
            beat.segments.push(Arc::downgrade(segment));
        }
    }

    /// The sign for the next wait on `stream`. The work must keep it.
    pub fn sign_for(&self, stream: &Stream) -> Result<Lease> {
        let (capturing, raw) = (stream.is_capturing(), stream.timeline().raw);
        loop {
            let mut beat = self.0.lock();
            let Some(beat_now) = &mut *beat else {
                return Err(Error::new(ErrorKind::InvalidState, "the team has no watchdog"));
            };
            // A graph may run on any stream, and beside the one that captured it.
            if let Some(lease) = beat_now.leases.get(&raw).filter(|_| !capturing) {
                return Ok(lease.clone());
            }
            if let Some(post) = beat_now.posts.iter().find(|post| Arc::strong_count(&post.sign) == 1) {
                let lease = Held::new(stream.platform(), post.sign.clone());
                if !capturing {
                    beat_now.leases.insert(raw, lease.clone());
                }
                return Ok(lease);
            }
            // Allocation may wait.
            drop(beat);
            let posts = new_posts(stream)?;
            if let Some(beat) = &mut *self.0.lock() {
                beat.posts.extend(posts);
            }
        }
    }
}

fn new_posts(stream: &Stream) -> Result<Vec<Post>> {
    let page = stream.device().pool(Space::Pinned).allocate(16 * SIGNS_PER_PAGE, None)?;
    let post = |index| {
        let sign = Arc::new(Sign { page: page.clone(), index });
        sign.words().iter().for_each(|word| word.store(0, Ordering::Release));
        Post { sign, since: Duration::ZERO, ended: false }
    };
    Ok((0..SIGNS_PER_PAGE).map(post).collect())
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _dropped_outside_the_lock = self.0.lock().take();
    }
}

fn patrol(platform: &Platform, beat: &Mutex<Option<Beat>>) {
    loop {
        let Some((alarm, timeout)) =
            beat.lock().as_mut().map(|beat| (beat.act(platform.now()), beat.health.timeout()))
        else {
            return;
        };
        let wait = Wait::idle(&"a rank to die or a stream to stall", NAP);
        platform.host().wait(alarm.map_or(wait, |alarm| wait.until(alarm)), &mut || {
            beat.lock().as_ref().is_none_or(|beat| beat.health.timeout() != timeout || beat.has_news())
        });
    }
}

impl Beat {
    fn has_news(&self) -> bool {
        let failed = self.health.has_failed();
        let is_news = |post: &Post| match post.sign.read() {
            0 => false,
            word if word & SEEN == 0 => true,
            _ if failed => !post.ended,
            word => self.deserter(post.sign.awaited(word)).is_some(),
        };
        self.mesh.hung_up(|rank| !self.hung_up[rank]).is_some() || self.posts.iter().any(is_news)
    }

    /// Does what there is to do, and returns when to look again at the latest.
    fn act(&mut self, now: Duration) -> Option<Duration> {
        while let Some(rank) = self.mesh.hung_up(|rank| !self.hung_up[rank]) {
            self.hung_up[rank] = true;
            let control = &self.health.control;
            if control.standing(rank) == Standing::Present {
                self.health.fail(died(self.health.name(rank), self.roster.members[rank].process));
                control.lower_standing(rank, Standing::Dead);
            }
            control.lower_standing(rank, Standing::Gone);
        }
        (0..self.posts.len()).filter_map(|index| self.attend(index, now)).min()
    }

    fn attend(&mut self, index: usize, now: Duration) -> Option<Duration> {
        let post = &mut self.posts[index];
        let word = Some(post.sign.read()).filter(|&word| word != 0)?;
        if word & SEEN == 0 {
            post.sign.words()[0]
                .compare_exchange(word, word | SEEN, Ordering::AcqRel, Ordering::Acquire)
                .ok()?;
            (post.since, post.ended) = (now, false);
        }
        let post = &self.posts[index];
        let (awaited, rank) = (post.sign.awaited(word), self.health.rank);
        if !self.health.has_failed() {
            let deadline = post.since.saturating_add(self.health.timeout());
            match self.deserter(awaited) {
                Some(peer) if post.sign.read() == word | SEEN => {
                    self.health.fail(left(self.health.name(rank), self.health.name(peer)))
                }
                _ if now >= deadline => self.health.fail(timed_out(
                    self.health.name(rank),
                    self.laggard(awaited).map(|peer| self.health.name(peer)),
                )),
                _ => return Some(deadline),
            };
        }
        // Two ranks may want opposite values in one gate, so they try at different times.
        let retry = RETRY + RETRY / 64 * rank as u32;
        if !post.ended || now >= post.since + retry {
            // What the stream did before its wait comes before the rescue.
            self.service.platform().inspect(|inspector| inspector.host_load(post.sign.address()));
            self.end(awaited);
            (self.posts[index].since, self.posts[index].ended) = (now, true);
        }
        Some(self.posts[index].since + retry)
    }

    fn end(&self, awaited: Awaited) {
        let (control, rank) = (&self.health.control, self.health.rank);
        let set = |lane, from, to, value| {
            let gate = control.gate(lane, from, to);
            gate.host.store(value, Ordering::Release);
            control.stored(gate);
        };
        match awaited {
            Awaited::Barrier => self.peers().for_each(|peer| {
                set(Lane::Barrier, rank, peer, EMPTY);
                set(Lane::Barrier, peer, rank, FULL);
            }),
            Awaited::Room(peer) => set(Lane::Pair, rank, peer, EMPTY),
            Awaited::Post(peer) => set(Lane::Pair, peer, rank, FULL),
            Awaited::Signal { address, value } => log_failure(self.overwrite(address, value)),
        }
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.health.control.size).filter(|&peer| peer != self.health.rank)
    }

    fn is_full(&self, lane: Lane, from: usize, to: usize) -> bool {
        self.health.control.gate(lane, from, to).host.load(Ordering::Acquire) == FULL
    }

    fn laggard(&self, awaited: Awaited) -> Option<usize> {
        let has_posted = |peer| (0..self.health.control.size).any(|to| self.is_full(Lane::Barrier, peer, to));
        match awaited {
            Awaited::Barrier => self.peers().find(|&peer| !has_posted(peer)),
            Awaited::Room(peer) | Awaited::Post(peer) => Some(peer),
            Awaited::Signal { .. } => None,
        }
    }

    /// A peer that is gone without having done its part.
    fn deserter(&self, awaited: Awaited) -> Option<usize> {
        let rank = self.health.rank;
        let mut gone = self.peers().filter(|&peer| self.health.control.standing(peer) >= Standing::Gone);
        gone.find(|&peer| match awaited {
            Awaited::Barrier => self.is_full(Lane::Barrier, rank, peer),
            Awaited::Room(awaited) => awaited == peer && self.is_full(Lane::Pair, rank, peer),
            Awaited::Post(awaited) => awaited == peer && !self.is_full(Lane::Pair, peer, rank),
            Awaited::Signal { .. } => false,
        })
    }

    /// The host cannot reach device memory, so this one rescue needs a stream.
    fn overwrite(&self, address: Address, value: u64) -> Result<()> {
        let holds = |segment: &Arc<Segment>| address.wrapping_sub(segment.local()) < segment.bytes() as u64;
        let Some(segment) = self.segments.iter().filter_map(Weak::upgrade).find(holds) else { return Ok(()) };
        let segment = Held::new(self.service.platform(), segment);
        // SAFETY: the usage keeps the segment, and a failed team hands out no block again.
        self.service.enqueue(Usage::new().keep(&segment), |backend, stream| unsafe {
            backend.word_ops(stream, &[WordOp::Write(address, value)])
        })
    }
}
