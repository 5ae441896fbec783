//! An all-gather between processes that share only an id.
//!
//! Whichever rank comes first listens under the id, whatever its number, so any rank that never comes can be named.
//! It stops listening before it answers, which frees the id for the next team.

use std::os::fd::AsFd;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rustix::event::PollFlags;
use symgpu_hal::{Error, ErrorKind, Platform, Result};

use crate::bootstrap::socket::{Link, Listener, MAX_MESSAGE, Received, Sent, first_ready};
use crate::bootstrap::{Interrupt, MAGIC, PROTOCOL};
use crate::errors::{decode, encode, name_ranks};
use crate::id::TeamId;
use crate::options::MAX_RANKS;

// The first byte of each message after the knock.
const DATA: u8 = 0;
const ERROR: u8 = 1;
/// A bit for each rank that has not come yet.
const ABSENT: u8 = 2;

/// How long the host stays after a disagreement, to tell the ranks that are still starting.
const LINGER: Duration = Duration::from_secs(5);
/// Connections that have said nothing yet. Past this many the oldest is closed, and a real rank tries again.
const MAX_STRANGERS: usize = 2 * MAX_RANKS;

/// A guest's first message. Every version starts it this way.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Hello {
    magic: [u8; 4],
    protocol: u32,
    id: [u8; 16],
    rank: u32,
    size: u32,
}

/// A rank that is looking for the others.
pub(crate) struct Rendezvous<'a> {
    pub platform: &'a Platform,
    pub id: TeamId,
    pub rank: usize,
    pub size: usize,
    pub timeout: Duration,
    pub interrupt: Interrupt<'a>,
}

/// A rank that has found them all.
pub(crate) struct Hub<'a> {
    rendezvous: Rendezvous<'a>,
    is_host: bool,
    /// The host's links to its guests, or a guest's to its host.
    links: Vec<(Hello, Link)>,
}

impl<'a> Rendezvous<'a> {
    pub fn meet(self) -> Result<Hub<'a>> {
        let deadline = self.platform.now().saturating_add(self.timeout);
        loop {
            if let Some(listener) = Listener::bind(self.id)? {
                let links = self.host(listener, deadline)?;
                return Ok(Hub { rendezvous: self, is_host: true, links });
            }
            if let Some(link) = Link::connect(self.id)?
                && self.visit(&link, deadline)?
            {
                return Ok(Hub { links: vec![(self.knock(), link)], rendezvous: self, is_host: false });
            }
            (self.interrupt)()?;
            if self.platform.now() >= deadline {
                return Err(self.never_came(u64::MAX));
            }
            self.platform.sleep(Duration::from_millis(1));
        }
    }

    fn knock(&self) -> Hello {
        let (rank, size) = (self.rank as u32, self.size as u32);
        Hello { magic: MAGIC, protocol: PROTOCOL, id: self.id.to_bytes(), rank, size }
    }

    /// Waits until `ready`, and says whether that was before the deadline.
    fn wait(&self, deadline: Duration, ready: impl Fn() -> bool + Sync) -> Result<bool> {
        let left = deadline.saturating_sub(self.platform.now());
        let poll = || if ready() { Ok(Some(Ok(true))) } else { Ok((self.interrupt)().err().map(Err)) };
        if left.is_zero() {
            return Ok(false);
        }
        self.platform.wait_for(&"the other ranks to join", left, poll).unwrap_or(Ok(false))
    }

    fn never_came(&self, absent: u64) -> Error {
        let absent = || (0..self.size).filter(|&rank| rank != self.rank && absent >> rank & 1 == 1);
        let cause = format!(
            "{} of {} did not join within {:?}; start every rank, as one user on one machine, with the same id",
            name_ranks(absent()),
            self.size,
            self.timeout
        );
        Error::new(ErrorKind::Timeout, cause).with_rank(absent().next().unwrap_or(self.rank))
    }

    /// Whether the host has admitted this rank. Otherwise it hung up without a word, and another will take over.
    fn visit(&self, host: &Link, deadline: Duration) -> Result<bool> {
        host.send(bytemuck::bytes_of(&self.knock()), None)?;
        let mut absent = u64::MAX;
        loop {
            if !self.wait(deadline, || first_ready([host.as_fd()], PollFlags::IN).is_some())? {
                let error = self.never_came(absent);
                tell([host], &error);
                return Err(error);
            }
            match host.receive() {
                Received::Nothing => {}
                Received::Closed => return Ok(false),
                Received::Message(message, _) => match message[..] {
                    [DATA] => return Ok(true),
                    [ABSENT, a, b, c, d, e, f, g, h] => absent = u64::from_le_bytes([a, b, c, d, e, f, g, h]),
                    _ => return Err(told(&message)),
                },
            }
        }
    }

    fn host(&self, listener: Listener, mut deadline: Duration) -> Result<Vec<(Hello, Link)>> {
        let mut door = Door { listener, strangers: Vec::new() };
        let mut guests: Vec<(Hello, Link)> = Vec::new();
        let mut fault: Option<Error> = None;
        let (mut expected, mut came) = (self.size, 1);
        let mut absent = (u64::MAX >> (64 - self.size)) & !(1 << self.rank);
        while came < expected {
            let sockets = || door.sockets().chain(guests.iter().map(|(_, link)| link.as_fd()));
            let outcome = self.wait(deadline, || first_ready(sockets(), PollFlags::IN).is_some());
            let arrivals = match outcome.and_then(|woken| woken.then(|| door.open(self.id)).transpose()) {
                Ok(Some(arrivals)) => arrivals,
                stopped => {
                    fault = fault.or(stopped.err()).or_else(|| Some(self.never_came(absent)));
                    break;
                }
            };
            let was_sound = fault.is_none();
            for (knock, link) in arrivals {
                fault = fault.or_else(|| self.objection(&knock, absent));
                absent &= !1u64.checked_shl(knock.rank).unwrap_or(0);
                (expected, came) = (expected.max(knock.size as usize), came + 1);
                guests.push((knock, link));
                for (_, guest) in &guests {
                    let _ = guest.send(&[&[ABSENT][..], &absent.to_le_bytes()].concat(), None);
                }
            }
            fault = fault.or_else(|| guests.iter().find_map(|(knock, link)| departure(knock, link)));
            if let Some(fault) = &fault {
                tell(guests.iter().map(|(_, link)| link), fault);
                guests.clear();
                if was_sound {
                    deadline = deadline.min(self.platform.now() + LINGER);
                }
            }
        }
        drop(door);
        if let Some(fault) = fault {
            tell(guests.iter().map(|(_, link)| link), &fault);
            return Err(fault);
        }
        guests.sort_by_key(|(knock, _)| knock.rank);
        guests.iter().try_for_each(|(_, guest)| self.send(guest, &[]))?;
        Ok(guests)
    }

    fn objection(&self, knock: &Hello, absent: u64) -> Option<Error> {
        let (own, rank) = (self.rank, knock.rank as usize);
        let cause = if knock.protocol != PROTOCOL {
            format!(
                "the ranks disagree on the protocol version: {PROTOCOL} on rank {own}; {} on rank {rank}; run one \
                 version of symgpu on all ranks",
                knock.protocol
            )
        } else if knock.size as usize != self.size {
            format!(
                "the ranks disagree on the team's size: {} on rank {own}; {} on rank {rank}; pass the same on all \
                 ranks",
                self.size, knock.size
            )
        } else if rank >= self.size || absent >> rank & 1 == 0 {
            format!("rank {rank} joined twice; give each of the {} ranks its own number", self.size)
        } else {
            return None;
        };
        Some(Error::new(ErrorKind::Mismatch, cause).with_rank(rank))
    }

    /// A link that has closed is left for the next receive to report.
    fn send(&self, link: &Link, bytes: &[u8]) -> Result<()> {
        let message = [&[DATA], bytes].concat();
        self.platform.wait_for(&"a rank to read its socket", self.timeout, || {
            (self.interrupt)()?;
            Ok((link.send(&message, None)? != Sent::Later).then_some(()))
        })
    }

    fn receive(&self, link: &Link, from: Option<usize>) -> Result<Vec<u8>> {
        let sender = from.map_or("the rank that came first".into(), |rank| format!("rank {rank}"));
        let what = format!("{sender} to go on joining");
        let received = self.platform.wait_for(&what, self.timeout, || match link.receive() {
            Received::Nothing => (self.interrupt)().map(|()| None),
            Received::Closed => Err(left_early(&sender)),
            Received::Message(message, _) if message[0] == DATA => Ok(Some(message[1..].to_vec())),
            Received::Message(message, _) => Err(told(&message)),
        });
        received.map_err(|error| error.rank().or(from).into_iter().fold(error, Error::with_rank))
    }
}

impl Hub<'_> {
    /// `bytes` fit one message.
    pub fn all_gather(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        let gathered = if self.is_host { self.relay(bytes) } else { self.ask(bytes) };
        gathered.inspect_err(|error| tell(self.links.iter().map(|(_, link)| link), error))
    }

    fn relay(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        let parts =
            self.links.iter().map(|(knock, link)| self.rendezvous.receive(link, Some(knock.rank as usize)));
        let mut parts = parts.collect::<Result<Vec<_>>>()?;
        parts.insert(self.rendezvous.rank, bytes.to_vec());
        let all = parts.concat();
        for (_, guest) in &self.links {
            all.chunks(MAX_MESSAGE - 1).try_for_each(|chunk| self.rendezvous.send(guest, chunk))?;
        }
        Ok(all)
    }

    fn ask(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        let host = &self.links[0].1;
        self.rendezvous.send(host, bytes)?;
        let mut all = Vec::new();
        while all.len() < bytes.len() * self.rendezvous.size {
            all.extend(self.rendezvous.receive(host, None)?);
        }
        Ok(all)
    }
}

struct Door {
    listener: Listener,
    strangers: Vec<Link>,
}

impl Door {
    fn sockets(&self) -> impl Iterator<Item = std::os::fd::BorrowedFd<'_>> {
        self.strangers.iter().map(Link::as_fd).chain([self.listener.as_fd()])
    }

    /// Those who have knocked for `id`. Whoever says anything else is shut out.
    fn open(&mut self, id: TeamId) -> Result<Vec<(Hello, Link)>> {
        for _ in 0..MAX_RANKS {
            let Some(link) = self.listener.accept()? else { break };
            self.strangers.push(link);
        }
        let mut arrivals = Vec::new();
        for link in std::mem::take(&mut self.strangers) {
            match link.receive() {
                Received::Nothing => self.strangers.push(link),
                Received::Closed => {}
                Received::Message(message, _) => {
                    let knock = message.get(..size_of::<Hello>()).map(bytemuck::pod_read_unaligned::<Hello>);
                    let knock = knock.filter(|knock| knock.magic == MAGIC && knock.id == id.to_bytes());
                    arrivals.extend(knock.map(|knock| (knock, link)));
                }
            }
        }
        self.strangers.drain(..self.strangers.len().saturating_sub(MAX_STRANGERS));
        Ok(arrivals)
    }
}

/// Why a guest gave up before it was admitted, if it has.
fn departure(knock: &Hello, guest: &Link) -> Option<Error> {
    match guest.receive() {
        Received::Nothing => None,
        Received::Closed => Some(left_early(&format!("rank {}", knock.rank)).with_rank(knock.rank as usize)),
        Received::Message(message, _) => Some(told(&message)),
    }
}

fn left_early(who: &str) -> Error {
    Error::new(ErrorKind::PeerLost, format!("{who} ended while the team was forming; look at its output"))
}

/// One who cannot be told has gone already.
fn tell<'a>(links: impl IntoIterator<Item = &'a Link>, error: &Error) {
    let message = [&[ERROR][..], &encode(error).unwrap_or_default()].concat();
    for link in links {
        let _ = link.send(&message, None);
    }
}

fn told(message: &[u8]) -> Error {
    let error = message.strip_prefix(&[ERROR]).and_then(|error| decode((0, error)).ok());
    error.unwrap_or_else(|| {
        Error::new(
            ErrorKind::Mismatch,
            "the process at the team's socket speaks another protocol; use a new id",
        )
    })
}
