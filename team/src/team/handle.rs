//! A rank's handle of its team.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use symgpu_hal::extend::{Arguments, ErrorState, Held, Serial};
use symgpu_hal::internal::PlatformInternals;
use symgpu_hal::{Argument, Device, Error, ErrorKind, Platform, Pod, Result};

use crate::control::agreement::{Call, HostCollectives};
use crate::control::health::Health;
use crate::errors::{aborted, died, require_equal};
use crate::heap::collective::Heap;
use crate::heap::membership::KeepAlive;
use crate::member::Member;
use crate::multinode::MultiNode;
use crate::options::TeamOptions;
use crate::team::form::Parent;

/// The most that one rank brings to a gather between hosts.
const MAX_GATHER_BYTES: usize = 16 << 20;

/// One rank's handle of a set of ranks that share a symmetric heap. Clones are the same rank.
///
/// All ranks make the calls marked *collective* in the same order. Each of those waits for the other hosts, and
/// either succeeds everywhere or gives every rank the same error. A timeout, an abort or a lost peer fails the team
/// for good. Dropping it never waits.
///
/// As a kernel's argument it is a `symgpu::Team`. One that spans machines passes its [`node`](Self::node) instead.
///
/// ```
/// # use symgpu_team::Team;
/// # let platform = symgpu_mock::Mock::new().devices(2).platform()?;
/// let sums = Team::threads(&platform, 4, |team| {
///     let half = team.split(team.rank() % 2, 0)?;
///     Ok(half.all_gather(team.rank())?.iter().sum::<usize>())
/// })?;
/// assert_eq!(sums, [2, 4, 2, 4]);
/// # Ok::<(), symgpu_hal::Error>(())
/// ```
#[derive(Clone)]
pub struct Team(pub(crate) Arc<Rank>, pub(crate) Option<Held<MultiNode>>);

/// A rank among those of its machine.
pub(crate) struct Rank {
    pub hosts: HostCollectives,
    pub heap: Heap,
    pub error_state: Arc<dyn ErrorState>,
    pub barriers: Serial,
    /// How often this rank has asked for the survivors.
    pub survivor_calls: AtomicUsize,
    pub options: TeamOptions,
    pub parent: Parent,
    pub may_spin: bool,
    pub checked: bool,
    pub everyone: Vec<usize>,
}

impl Drop for Team {
    fn drop(&mut self) {
        // A forked child leaks its copy. Releasing it would take the parent out of the team, and would need locks
        // that threads held at the fork.
        if self.health().process.is_parent() {
            std::mem::forget(self.clone());
        }
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let health = &self.hosts.health;
        let host = health.control.platform.host();
        // Under a simulator `Team::threads` aborts a little later, so that peers can run the race behind the panic.
        let aborts_later = || self.parent.group.is_some() && host.takes_turns();
        if host.is_killed() {
            health.fail(died(health.name(health.rank), std::process::id()));
        } else if std::thread::panicking() && !aborts_later() {
            health.fail(aborted(health.name(health.rank), "it panicked"));
        }
        health.abandon();
    }
}

impl Team {
    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        let health = self.health();
        if self.spans_machines() { health.name(health.rank) } else { health.rank }
    }

    /// How many ranks the team has.
    #[inline]
    pub fn size(&self) -> usize {
        self.members().len()
    }

    /// This rank's device.
    #[inline]
    pub fn device(&self) -> &Device {
        self.0.heap.factory.service.device()
    }

    /// The platform of that device.
    #[inline]
    pub fn platform(&self) -> &Platform {
        self.device().platform()
    }

    /// Where each rank runs.
    #[inline]
    pub fn members(&self) -> &[Member] {
        self.1.as_ref().map_or(&self.0.hosts.roster.members, |multi_node| &multi_node.members)
    }

    /// How many of the team's ranks use this rank's GPU, this one included.
    pub fn ranks_on_card(&self) -> usize {
        self.0.hosts.roster.ranks_on_gpu_of(self.health().rank)
    }

    /// The most ranks that share any one GPU of this machine.
    pub fn most_ranks_on_a_card(&self) -> usize {
        self.0.everyone.iter().map(|&rank| self.0.hosts.roster.ranks_on_gpu_of(rank)).max().unwrap_or(1)
    }

    /// Whether all ranks are threads of this process.
    pub fn is_one_process(&self) -> bool {
        !self.spans_machines() && self.0.hosts.roster.is_one_process()
    }

    /// Whether kernels should wait for peers by spinning. It is the same on all ranks of a machine.
    ///
    /// They should not where processes take turns on a GPU. The library then waits through stream operations.
    #[inline]
    pub fn may_spin(&self) -> bool {
        self.0.may_spin
    }

    /// How long one wait of this rank may take.
    pub fn timeout(&self) -> Duration {
        self.health().timeout()
    }

    /// Sets the timeout of this rank's waits, also of those that are queued or captured in a graph.
    pub fn set_timeout(&self, timeout: Duration) {
        self.health().set_timeout(timeout);
    }

    /// Runs `body`, in which this thread's waits for the team have their own timeout. [`Duration::MAX`] means none.
    ///
    /// That holds for the work that it queues or captures, whenever that runs, and for its waits on the host. A wait
    /// that passes this timeout fails the team as any other does. One with none still ends if the team fails.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # symgpu_mock::Mock::new().ranks(2).run(|team| {
    /// // The other ranks may be idle for hours.
    /// team.with_timeout(Duration::MAX, || team.host_barrier())?;
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn with_timeout<R>(&self, timeout: Duration, body: impl FnOnce() -> R) -> R {
        self.health().with_timeout(timeout, body)
    }

    /// Fails the team, which ends every rank's waits with [`ErrorKind::Aborted`]. An earlier failure is kept.
    pub fn abort(&self, reason: impl fmt::Display) {
        self.fail(aborted(self.health().name(self.health().rank), reason));
    }

    /// The team's first failure, if there is one. It never waits.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.health().check().map_err(|error| error.during("Team::check"))
    }

    /// Returns when every rank's host has called it. It does not wait for streams. Collective.
    #[track_caller]
    pub fn host_barrier(&self) -> Result<()> {
        self.collective("Team::host_barrier", |call| call.agree(Ok(())))
    }

    /// Every rank's `value`, in rank order, between hosts. Collective.
    #[track_caller]
    pub fn all_gather<T: Pod>(&self, value: T) -> Result<Vec<T>> {
        self.collective("Team::all_gather", |call| {
            let element = std::any::type_name::<T>();
            let named = [element.as_bytes(), b"\0", bytemuck::bytes_of(&value)].concat();
            let messages = call.gather_bytes(within_limit(&named))?;
            let types = messages.iter().map(|message| {
                let name = message.split(|&byte| byte == 0).next().unwrap_or_default();
                format!("{} ({} bytes)", String::from_utf8_lossy(name), message.len() - name.len() - 1)
            });
            require_equal("the type", types, "gather the same type on all ranks")?;
            Ok(messages
                .iter()
                .map(|message| bytemuck::pod_read_unaligned(&message[element.len() + 1..]))
                .collect())
        })
    }

    /// Every rank's bytes, in rank order, between hosts. Their lengths may differ, up to 16 MiB. Collective.
    #[track_caller]
    pub fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.collective("Team::all_gather_bytes", |call| {
            Ok(call.gather_bytes(within_limit(bytes))?.iter().map(<[u8]>::to_vec).collect())
        })
    }

    /// Gives `outcome` back if it is `Ok` on every rank, and otherwise the lowest rank's error to all. Collective.
    #[track_caller]
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        self.collective("Team::agree", |call| call.agree(outcome))
    }

    /// Runs a collective call of several steps. Ranks that are in a call of another name get an error.
    #[track_caller]
    pub(crate) fn collective<R>(
        &self,
        name: &'static str,
        body: impl FnOnce(&Call<'_>) -> Result<R>,
    ) -> Result<R> {
        self.platform()
            .call(name, || body(&self.0.hosts.begin(name, self.1.as_deref().map(|nodes| nodes as _))?))
    }

    /// Fails the team unless it has failed already, and returns the failure that is kept.
    pub(crate) fn fail(&self, error: Error) -> Error {
        self.health().fail(error)
    }

    pub(crate) fn keep_alive(&self) -> KeepAlive {
        KeepAlive {
            _counted: self.0.heap.membership.dma_proxies.clone(),
            membership: self.0.heap.membership.clone(),
            allocator: self.0.heap.allocator.clone(),
        }
    }

    #[inline]
    pub(crate) fn health(&self) -> &Arc<Health> {
        &self.0.hosts.health
    }
}

fn within_limit(bytes: &[u8]) -> Result<&[u8]> {
    if bytes.len() <= MAX_GATHER_BYTES {
        return Ok(bytes);
    }
    let cause = format!("{} bytes are too many for a gather between hosts; send at most 16 MiB", bytes.len());
    Err(Error::new(ErrorKind::LimitExceeded, cause))
}

impl Argument for Team {
    #[inline]
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
        self.require_one_machine()?;
        self.add_to(arguments.value(self.handle()).usage());
        Ok(())
    }
}

impl PartialEq for Team {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) && self.spans_machines() == other.spans_machines()
    }
}

impl Eq for Team {}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {} on {:?}", self.rank(), self.size(), self.device())
    }
}
