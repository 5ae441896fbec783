//! Running a case on ranks that an external launcher, such as mpirun, has started.

use std::time::{Duration, Instant};

use symgpu_hal::{Platform, Result};
use symgpu_team::{Team, TeamId, TeamOptions};

use super::{ProcessRank, Request, catch, execute};
use crate::author::{Context, Stop, skip};
use crate::case::{Body, TIMEOUT};
use crate::{Case, CaseResult, Outcome};

impl Case {
    /// The size of team, nearest to `ranks`, that it can run on.
    pub fn ranks_near(&self, ranks: usize) -> usize {
        ranks.clamp(*self.needs.ranks.start(), *self.needs.ranks.end())
    }

    /// Runs this process's rank of the case, on the team that `join` forms with the options that it is given.
    ///
    /// A case that needs no team, kills a rank or uses over 2 GiB is skipped. Only its waits have deadlines.
    pub fn run_on(&self, platform: &Platform, join: impl FnOnce(TeamOptions) -> Result<Team>) -> CaseResult {
        static PANICS: std::sync::Once = std::sync::Once::new();
        PANICS.call_once(execute::record_panics);
        let start = Instant::now();
        let verdict = catch(|| {
            let Body::Team(body) = &self.body else { return skip("it forms its own teams") };
            let ends_a_rank = self.needs.processes == Some(true) && !self.needs.checks;
            if self.needs.destructive
                || self.needs.large
                || self.needs.processes == Some(false)
                || ends_a_rank
            {
                return skip("it ends a rank, uses over 2 GiB or needs threads");
            }
            let team = join((self.needs.team_options)(TeamOptions::new().timeout(TIMEOUT)))?;
            let request = Request {
                case: self.name().to_owned(),
                seed: 0,
                ranks: team.size(),
                devices: Vec::new(),
                soak: Duration::ZERO,
                timeout: TIMEOUT,
                process_rank: Some(ProcessRank { rank: team.rank(), team: TeamId::new()? }),
            };
            body(&Context::new(platform, &request, Some(team.rank())).on(team.device()), team)
        });
        let (outcome, reason) = match verdict {
            Ok(()) => (Outcome::Passed, None),
            Err(Stop::Skip(why)) => (Outcome::Skipped, Some(why)),
            Err(Stop::Echo(why) | Stop::Fail(why)) => (Outcome::Failed, Some(why)),
        };
        let (name, rule) = (self.name().to_owned(), self.rule().to_owned());
        CaseResult { name, rule, outcome, reason, duration: start.elapsed() }
    }
}
