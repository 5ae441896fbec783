//! Collective calls between hosts, through shared memory.
//!
//! In each round every rank posts a message and reads all the others. A rank can be at most one round ahead,
//! so two pages for each rank are enough. All ranks read the same messages, so all get the same result.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use serde::Serialize;
use serde::de::DeserializeOwned;
use symgpu_hal::extend::ErrorState;
use symgpu_hal::internal::PlatformInternals;
use symgpu_hal::raw::Exported;
use symgpu_hal::{Error, ErrorKind, Result};

use crate::bootstrap::mesh::Mesh;
use crate::control::block::{PAGE_WORDS, PeerState, load_bytes, store_bytes};
use crate::control::health::Health;
use crate::errors::{blame, decode, encode, left, name_ranks, require_equal, unreadable};
use crate::member::Roster;

// The words of a message.
const ROUND: usize = 0;
const LENGTH: usize = 1;
const NAME: Range<usize> = 2..8;
const BODY: usize = NAME.end;
const BODY_BYTES: usize = 8 * (PAGE_WORDS - BODY);
/// Set in the length when the message is an error.
const REFUSED: u64 = 1 << 63;

const SAME_CALLS: &str = "make the same collective calls on all ranks, in the same order";

/// The other machines of a team that spans several.
pub(crate) trait Nodes: Sync {
    /// The ranks on each machine.
    fn machines(&self) -> &[Vec<usize>];

    /// Gives the first rank of each machine the bytes of all of them. Only those ranks call it.
    fn swap(&self, health: &Health, mine: &[u8]) -> Result<Vec<Vec<u8>>>;
}

/// One rank's end of the hosts' collectives.
pub(crate) struct HostCollectives {
    pub health: Arc<Health>,
    pub roster: Arc<Roster>,
    pub mesh: Arc<Mesh>,
    rounds: AtomicU64,
    in_call: AtomicBool,
}

/// A collective call in progress. Each of its steps gives all ranks `Ok`, or all the same error.
pub(crate) struct Call<'a> {
    hosts: &'a HostCollectives,
    name: &'static str,
    /// Set where the other machines take part.
    multi_node: Option<&'a dyn Nodes>,
    /// Whether this value began the call, and so ends it.
    is_first: bool,
    /// Whether all machines have had an error already, after which some may have left the call.
    has_failed: AtomicBool,
}

/// Each rank's message.
pub(crate) struct Messages {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Messages {
    pub fn of(&self, rank: usize) -> &[u8] {
        &self.bytes[rank.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[rank]]
    }

    /// All of them, in rank order.
    pub fn joined(self) -> Vec<u8> {
        self.bytes
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.ends.len()).map(|rank| self.of(rank))
    }
}

/// An object that a rank has [shared](Call::share).
pub(crate) enum IpcHandle<T> {
    /// From a rank of this process.
    Local(Arc<T>),
    /// From another process, to import.
    Remote(Exported),
}

impl HostCollectives {
    pub fn new(health: Arc<Health>, roster: Arc<Roster>, mesh: Arc<Mesh>) -> Self {
        Self { health, roster, mesh, rounds: AtomicU64::new(0), in_call: AtomicBool::new(false) }
    }

    pub fn begin<'a>(&'a self, name: &'static str, multi_node: Option<&'a dyn Nodes>) -> Result<Call<'a>> {
        self.health.check()?;
        if self.in_call.swap(true, Ordering::Acquire) {
            let cause = "this rank is inside another collective call of the team; make them one at a time";
            return Err(Error::new(ErrorKind::InvalidState, cause));
        }
        Ok(Call { hosts: self, name, multi_node, is_first: true, has_failed: AtomicBool::new(false) })
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        if self.is_first {
            self.hosts.in_call.store(false, Ordering::Release);
        }
    }
}

impl Call<'_> {
    pub(crate) fn mesh(&self) -> &Arc<Mesh> {
        &self.hosts.mesh
    }

    pub(crate) fn roster(&self) -> &Roster {
        &self.hosts.roster
    }

    /// This rank's number among those that take part.
    pub(crate) fn rank(&self) -> usize {
        let health = &self.hosts.health;
        if self.multi_node.is_some() { health.name(health.rank) } else { health.rank }
    }

    /// Whether that participant is on this machine.
    pub(crate) fn is_on_node(&self, rank: usize) -> bool {
        self.multi_node.is_none() || self.hosts.health.names.contains(&rank)
    }

    /// The same call, for steps that only this machine's ranks take.
    pub(crate) fn on_node(&self) -> Self {
        Self { multi_node: None, is_first: false, has_failed: AtomicBool::new(false), ..*self }
    }

    /// Makes the outcome of steps [on the node](Self::on_node) that of all machines.
    pub(crate) fn conclude<T>(&self, outcome: Result<T>) -> Result<T> {
        if self.multi_node.is_some() && !self.has_failed.load(Ordering::Relaxed) {
            self.agree(outcome)
        } else {
            outcome
        }
    }

    /// Gives `outcome` back if every rank's is `Ok`, and otherwise the error of the lowest rank that has one.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        self.gather_bytes(outcome.as_ref().map(|_| &[][..]).map_err(Error::clone))?;
        outcome
    }

    /// As [`agree`](Self::agree), and gives every rank's value.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, outcome: Result<T>) -> Result<Vec<T>> {
        let message = outcome.and_then(|value| encode(&value));
        self.gather_bytes(message.as_deref().map_err(Error::clone))?.iter().enumerate().map(decode).collect()
    }

    /// As [`gather`](Self::gather), for messages of any lengths.
    pub fn gather_bytes(&self, outcome: Result<&[u8]>) -> Result<Messages> {
        if let Some(multi_node) = self.multi_node {
            return self
                .gather_across(multi_node, outcome)
                .inspect_err(|_| self.has_failed.store(true, Ordering::Relaxed));
        }
        let refusal;
        let (message, flag) = match outcome {
            Ok(message) => (message, 0),
            Err(error) => {
                refusal = encode(&error)?;
                (&refusal[..], REFUSED)
            }
        };
        let (control, length) = (&self.hosts.health.control, message.len() as u64 | flag);
        let round = self.round(length, message)?;
        let stated = |rank| control.message_page(rank, round)[LENGTH].load(Ordering::Relaxed);
        let refuser = (0..control.size).find(|&rank| stated(rank) & REFUSED != 0);
        let lengths: Vec<_> = (0..control.size).map(|rank| (stated(rank) & !REFUSED) as usize).collect();
        let messages = self.read(round, &lengths, message)?;
        match refuser {
            None => Ok(messages),
            Some(rank) => Err(blame(self.hosts.health.name(rank), &decode((rank, messages.of(rank)))?)),
        }
    }

    /// Each machine gathers, their first ranks swap what they have, and each machine hands the whole out.
    fn gather_across(&self, multi_node: &dyn Nodes, outcome: Result<&[u8]>) -> Result<Messages> {
        let (health, mut node) = (&self.hosts.health, self.on_node());
        // The names are compared at the end, so that a machine whose ranks differ still serves the others.
        node.name = "a collective call";
        let label = encode(&(self.name, outcome.as_ref().err()))?;
        let here = node.gather_bytes(Ok(&frame([&label[..], outcome.unwrap_or_default()])))?;
        let all = match health.rank {
            0 => frame(
                multi_node
                    .swap(health, &frame(here.iter()))
                    .map_err(|error| health.fail(error))?
                    .iter()
                    .map(Vec::as_slice),
            ),
            _ => Vec::new(),
        };
        let all = node.gather_bytes(Ok(&all))?;
        let mut parts = vec![None; multi_node.machines().iter().map(Vec::len).sum()];
        for (ranks, machine) in multi_node.machines().iter().zip(unframe(all.of(0))) {
            for (&rank, mut part) in ranks.iter().zip(unframe(machine).map(unframe)) {
                parts[rank] = part.next().zip(part.next());
            }
        }
        let (mut messages, mut labels) = (Messages { bytes: Vec::new(), ends: Vec::new() }, Vec::new());
        for (rank, part) in parts.into_iter().enumerate() {
            let (label, message) = part.ok_or_else(|| unreadable(rank))?;
            labels.push(decode::<(String, Option<Error>)>((rank, label))?);
            messages.bytes.extend_from_slice(message);
            messages.ends.push(messages.bytes.len());
        }
        require_equal("the call", labels.iter().map(|label| &label.0), SAME_CALLS)?;
        let refusal =
            labels.iter().enumerate().find_map(|(rank, label)| Some(blame(rank, label.1.as_ref()?)));
        refusal.map_or(Ok(messages), Err)
    }

    /// Reads the bodies of `round`, and of as many more rounds as the longest message needs.
    fn read(&self, mut round: u64, lengths: &[usize], mine: &[u8]) -> Result<Messages> {
        let control = &self.hosts.health.control;
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let mut bytes = Vec::with_capacity(lengths.iter().sum::<usize>() + 8);
        if longest <= BODY_BYTES {
            for (rank, &length) in lengths.iter().enumerate() {
                load_bytes(&control.message_page(rank, round)[BODY..], length, &mut bytes);
            }
        } else {
            let mut parts = vec![Vec::new(); lengths.len()];
            for offset in (0..longest).step_by(BODY_BYTES) {
                if offset > 0 {
                    round = self.round(0, mine.get(offset..).unwrap_or_default())?;
                }
                for (rank, part) in parts.iter_mut().enumerate() {
                    load_bytes(
                        &control.message_page(rank, round)[BODY..],
                        lengths[rank].saturating_sub(offset),
                        part,
                    );
                }
            }
            parts.iter().for_each(|part| bytes.extend_from_slice(part));
        }
        let ends = lengths.iter().scan(0, |end, length| {
            *end += length;
            Some(*end)
        });
        Ok(Messages { bytes, ends: ends.collect() })
    }

    /// Posts a message, waits for everybody's, and returns the round's number.
    fn round(&self, length: u64, body: &[u8]) -> Result<u64> {
        let HostCollectives { health, rounds, .. } = self.hosts;
        let control = &health.control;
        let round = rounds.fetch_add(1, Ordering::Relaxed) + 1;
        let page = control.message_page(health.rank, round);
        let mut name = [0; 8 * (NAME.end - NAME.start)];
        name.iter_mut().zip(self.name.bytes()).for_each(|(slot, byte)| *slot = byte);
        store_bytes(&page[NAME], &name);
        store_bytes(&page[BODY..], body);
        page[LENGTH].store(length, Ordering::Relaxed);
        // Each page has its own key for the race checker. With one key, a rank that is a round ahead would order
        // its later work before the others', and so hide races.
        let key = control.message_page(0, round).as_ptr().addr();
        control.platform.inspect(|inspector| inspector.release(key));
        page[ROUND].store(round, Ordering::Release);

        let awaited = Absent { health, round, name: self.name };
        let mut next = 0;
        let waited = control.platform.wait_for(&awaited, health.timeout(), || {
            // Read the failure and the peer's state before its message. A round that completed earlier then succeeds.
            let outcome = health.check();
            while next < control.size {
                let peer_state = control.peer_state(next);
                if !awaited.has_posted(next) {
                    outcome?;
                    return if peer_state == PeerState::Present {
                        Ok(None)
                    } else {
                        Err(left(health.name(health.rank), health.name(next)))
                    };
                }
                next += 1;
            }
            Ok(Some(()))
        });
        waited.map_err(|error| {
            let culprit = error.rank().unwrap_or(health.name(next));
            health.fail(error.with_rank(culprit))
        })?;
        control.platform.inspect(|inspector| inspector.acquire(key));
        self.require_one_call(round).map(|()| round)
    }

    fn require_one_call(&self, round: u64) -> Result<()> {
        let control = &self.hosts.health.control;
        let words = |rank| &control.message_page(rank, round)[NAME];
        let values = |rank| words(rank).iter().map(|word| word.load(Ordering::Relaxed));
        if (1..control.size).all(|rank| values(rank).eq(values(0))) {
            return Ok(());
        }
        let names = (0..control.size).map(|rank| {
            let mut name = Vec::new();
            load_bytes(words(rank), usize::MAX, &mut name);
            String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned()
        });
        require_equal("the call", names, SAME_CALLS)
    }

    /// Hands each rank's object, if it has one, to all. `export` runs only if the team has other processes.
    pub fn share<T: Any + Send + Sync>(
        &self,
        outcome: Result<Option<Arc<T>>>,
        export: impl FnOnce(&T) -> Result<Exported>,
    ) -> Result<Vec<Option<IpcHandle<T>>>> {
        let mailbox = &self.hosts.health.control.mailboxes[self.hosts.health.rank];
        let exported = outcome.and_then(|object| {
            let Some(object) = object else { return Ok(None) };
            *mailbox.lock() = Some(object.clone());
            Ok(Some(if self.roster().is_one_process() { Exported::default() } else { export(&object)? }))
        });
        let handles = self.deliver(exported);
        let _handed_over = mailbox.lock().take();
        handles
    }

    fn deliver<T: Any + Send + Sync>(
        &self,
        mine: Result<Option<Exported>>,
    ) -> Result<Vec<Option<IpcHandle<T>>>> {
        let HostCollectives { health, roster, mesh, .. } = self.hosts;
        let label = |exported: &Exported| (exported.bytes.clone(), exported.descriptor.is_some());
        let labels = self.gather(mine.as_ref().map(|mine| mine.as_ref().map(label)).map_err(Error::clone))?;
        let sends = |rank: usize| labels[rank].as_ref().is_some_and(|label| label.1);
        let mine = mine?.and_then(|mine| mine.descriptor);
        let descriptors = mesh
            .exchange(&health.control.platform, health.timeout(), &|| health.check(), mine, sends)
            .map_err(|error| health.fail(blame(health.name(health.rank), &error)))?;
        let handles = labels.into_iter().zip(descriptors).enumerate().map(|(rank, (label, descriptor))| {
            let Some((bytes, _)) = label else { return Ok(None) };
            if !roster.shares_process(rank) {
                return Ok(Some(IpcHandle::Remote(Exported { bytes, descriptor: descriptor.transpose()? })));
            }
            let object = health.control.mailboxes[rank].lock().clone().and_then(|any| any.downcast().ok());
            object.map(|object| Some(IpcHandle::Local(object))).ok_or_else(|| unreadable(rank))
        });
        self.agree(handles.collect())
    }
}

/// The ranks that a round still waits for.
struct Absent<'a> {
    health: &'a Health,
    round: u64,
    name: &'static str,
}

impl Absent<'_> {
    #[inline]
    fn has_posted(&self, rank: usize) -> bool {
        self.health.control.message_page(rank, self.round)[ROUND].load(Ordering::Acquire) >= self.round
    }
}

impl fmt::Display for Absent<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let absent = (0..self.health.control.size).filter(|&rank| !self.has_posted(rank));
        write!(f, "{} to call {}", name_ranks(absent.map(|rank| self.health.name(rank))), self.name)
    }
}

/// Joins messages, each after its length.
fn frame<'a>(messages: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut framed = Vec::new();
    for message in messages {
        framed.extend_from_slice(&(message.len() as u64).to_le_bytes());
        framed.extend_from_slice(message);
    }
    framed
}

fn unframe(mut framed: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = framed.split_first_chunk()?;
        let message;
        (message, framed) = rest.split_at_checked(u64::from_le_bytes(*length) as usize)?;
        Some(message)
    })
}
