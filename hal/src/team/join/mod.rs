//! The ways in which ranks find each other.

mod bootstrap;
mod environment;
mod hub;
mod id;
mod table;

pub use bootstrap::{Bootstrap, bootstrap_fn};
pub use environment::Job;
pub(super) use hub::Seeker;
pub use id::TeamId;
pub(super) use table::Table;

use super::form::{AllGather, Founder, Lineage};
use super::options::require_seat;
use crate::{Error, Platform, Result, Team, TeamOptions};

pub(super) const NAME: &str = "Team::join";

/// Polled during a wait, which its error ends.
type Interrupt<'a> = &'a (dyn Fn() -> Result<()> + Sync);

impl Team {
    /// Joins the job that `symgpu run`, torchrun, mpirun or srun has started on this machine. Collective.
    ///
    /// [`Job::from_env`] tells whether there is one. Each call makes a new team.
    #[track_caller]
    pub fn from_env(platform: &Platform) -> Result<Self> {
        TeamOptions::new().from_env(platform)
    }

    /// Joins the ranks, on this machine and of this user, that pass the same `id`. Collective.
    #[track_caller]
    pub fn join(platform: &Platform, id: &TeamId, rank: usize, size: usize) -> Result<Self> {
        TeamOptions::new().join(platform, id, rank, size)
    }
}

impl TeamOptions {
    /// As [`Team::from_env`], with these options.
    #[track_caller]
    pub fn from_env(&self, platform: &Platform) -> Result<Team> {
        let job = Job::from_env()?.ok_or_else(|| {
            let cause = "no launcher has started this process; use `symgpu run -n N -- PROGRAM`, torchrun, mpirun or srun";
            Error::invalid(cause).during(NAME)
        })?;
        self.join(platform, &job.id, job.rank, job.size)
    }

    /// As [`Team::join`], with these options.
    #[track_caller]
    pub fn join(&self, platform: &Platform, id: &TeamId, rank: usize, size: usize) -> Result<Team> {
        platform.call(NAME, || {
            require_seat(rank, size, super::MAX_RANKS)?;
            let seeker =
                Seeker { platform, id: *id, rank, size, timeout: self.timeout, interrupt: &|| Ok(()) };
            let mut hub = seeker.meet()?;
            self.form(platform, rank, size, &mut |bytes| hub.all_gather(bytes), Lineage::new())
        })
    }

    /// Joins through a blocking all-gather, as [`Bootstrap::all_gather`] describes it. Collective.
    ///
    /// The team's timeout cannot interrupt the closure, so it should have one of its own.
    #[track_caller]
    pub fn join_with(
        &self,
        platform: &Platform,
        rank: usize,
        size: usize,
        mut all_gather: impl FnMut(&[u8]) -> Result<Vec<u8>>,
    ) -> Result<Team> {
        platform.call(NAME, || self.form(platform, rank, size, &mut all_gather, Lineage::new()))
    }

    fn form<'a>(
        &self,
        platform: &Platform,
        rank: usize,
        size: usize,
        all_gather: &'a mut AllGather<'a>,
        lineage: Lineage,
    ) -> Result<Team> {
        // A bad seat shows in the all-gather, where the other ranks are waiting.
        Founder { rank, size, all_gather }.form_anywhere(platform, self, lineage, None)
    }
}
