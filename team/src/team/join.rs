//! The ways in which ranks find each other.

use symgpu_hal::{Error, Platform, Result};

use crate::bootstrap::JOIN;
use crate::bootstrap::environment::Job;
use crate::bootstrap::gather::AllGather;
use crate::bootstrap::rendezvous::Rendezvous;
use crate::id::TeamId;
use crate::options::{MAX_RANKS, TeamOptions, require_rank_in};
use crate::team::form::{Parent, TeamBuilder};
use crate::team::handle::Team;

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
            Error::invalid(cause).during(JOIN)
        })?;
        self.join(platform, &job.id, job.rank, job.size)
    }

    /// As [`Team::join`], with these options.
    #[track_caller]
    pub fn join(&self, platform: &Platform, id: &TeamId, rank: usize, size: usize) -> Result<Team> {
        platform.call(JOIN, || {
            require_rank_in(rank, size, MAX_RANKS)?;
            let rendezvous =
                Rendezvous { platform, id: *id, rank, size, timeout: self.timeout, interrupt: &|| Ok(()) };
            let mut gather = rendezvous.meet()?;
            self.form(platform, rank, size, &mut |bytes| gather.all_gather(bytes), Parent::new())
        })
    }

    /// Joins through a blocking all-gather, as [`crate::Bootstrap::all_gather`] describes it. Collective.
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
        platform.call(JOIN, || self.form(platform, rank, size, &mut all_gather, Parent::new()))
    }

    pub(crate) fn form<'a>(
        &self,
        platform: &Platform,
        rank: usize,
        size: usize,
        all_gather: &'a mut AllGather<'a>,
        parent: Parent,
    ) -> Result<Team> {
        // A bad rank or size shows in the all-gather, where the other ranks are waiting.
        TeamBuilder { rank, size, names: &[], all_gather }.form_anywhere(platform, self, parent, None)
    }
}
