//! Choosing cases and running them on one target.

use std::ffi::OsString;
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::author::Stop;
use crate::case::{Body, TIMEOUT};
use crate::run::{self, Request, WorkerPool};
use crate::{Case, CaseResult, Outcome, Report, Target};

/// The cases, and where and how to run them.
///
/// Cases run in worker processes, which are this program started again with the same arguments. So the
/// program builds the same suite each time, and calls [`serve_if_worker`](Self::serve_if_worker) before it
/// does anything that should happen only once.
pub struct Suite {
    name: String,
    target: Box<dyn Target>,
    ranks: usize,
    processes: bool,
    devices: Vec<usize>,
    seed: u64,
    large: bool,
    soak: Duration,
    deadline: Option<Duration>,
    jobs: usize,
    filters: Vec<String>,
    teams_only: bool,
    known_failures: Vec<(String, String)>,
    environment: Vec<(OsString, OsString)>,
    rank_environment: Vec<(OsString, OsString)>,
    /// For cases that take one process, and for those whose ranks are processes.
    idle: Mutex<[Vec<WorkerPool>; 2]>,
}

impl Suite {
    /// All cases but the large ones, on four ranks that are threads. The seed is `SYMGPU_SEED`, or 0.
    pub fn new(name: impl Into<String>, target: impl Target) -> Self {
        Self {
            name: name.into(),
            target: Box::new(target),
            ranks: 4,
            processes: false,
            devices: Vec::new(),
            seed: std::env::var("SYMGPU_SEED").ok().and_then(|seed| seed.trim().parse().ok()).unwrap_or(0),
            large: false,
            soak: Duration::ZERO,
            deadline: None,
            jobs: 1,
            filters: Vec::new(),
            teams_only: false,
            known_failures: Vec::new(),
            environment: Vec::new(),
            rank_environment: Vec::new(),
            idle: Mutex::default(),
        }
    }

    /// Sets the size of teams. A case that needs another size takes that.
    #[must_use]
    pub fn ranks(mut self, ranks: usize) -> Self {
        self.ranks = ranks;
        self
    }

    /// Makes ranks processes instead of threads.
    #[must_use]
    pub fn processes(mut self, processes: bool) -> Self {
        self.processes = processes;
        self
    }

    /// Puts rank r on entry r modulo the length of this list. An empty list stands for all devices.
    #[must_use]
    pub fn devices(mut self, ordinals: impl IntoIterator<Item = usize>) -> Self {
        self.devices = ordinals.into_iter().collect();
        self
    }

    /// Sets the seed of the cases' data and of a simulator's schedules.
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Runs the cases that use over 2 GiB, which are skipped otherwise.
    #[must_use]
    pub fn large(mut self, large: bool) -> Self {
        self.large = large;
        self
    }

    /// Makes the case `program::soak` go on for this long. By default it ends as soon as it can.
    #[must_use]
    pub fn soak(mut self, duration: Duration) -> Self {
        self.soak = duration;
        self
    }

    /// Ends any case that takes longer than this in real time. By default most cases have two minutes.
    #[must_use]
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = Some(deadline);
        self
    }

    /// Runs this many cases at once. Cases that share a real device disturb each other, so the default is 1.
    #[must_use]
    pub fn jobs(mut self, jobs: usize) -> Self {
        self.jobs = jobs.max(1);
        self
    }

    /// Chooses the cases of this area or this rule, or else those whose name contains it. Filters add up.
    #[must_use]
    pub fn filter(mut self, filter: impl Into<String>) -> Self {
        self.filters.push(filter.into());
        self
    }

    /// Leaves out the cases that are given no team, for a suite that differs from another only in its ranks.
    #[must_use]
    pub fn teams_only(mut self, teams_only: bool) -> Self {
        self.teams_only = teams_only;
        self
    }

    /// Declares that the case with this name fails, and why. It is then skipped if it does, and failed if not.
    #[must_use]
    pub fn known_failure(mut self, case: impl Into<String>, reason: impl Into<String>) -> Self {
        self.known_failures.push((case.into(), reason.into()));
        self
    }

    /// Sets an environment variable in the workers.
    #[must_use]
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// As [`env`](Self::env), only in workers that are one rank among several processes.
    #[must_use]
    pub fn rank_env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.rank_environment.push((name.into(), value.into()));
        self
    }

    /// The name that it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The cases that the filters choose.
    pub fn cases(&self) -> Vec<Case> {
        let all = crate::cases();
        let is_exactly = |case: &Case, filter: &str| {
            case.rule() == filter || case.name().split("::").next() == Some(filter) || case.name() == filter
        };
        let filters: Vec<_> = self
            .filters
            .iter()
            .map(|filter| (filter, all.iter().any(|case| is_exactly(case, filter))))
            .collect();
        let chosen = |case: &Case| {
            filters.iter().any(|&(filter, exact)| match exact {
                true => is_exactly(case, filter),
                false => case.name().contains(filter),
            })
        };
        let suits = |case: &Case| !self.teams_only || matches!(case.body, Body::Team(_));
        all.into_iter().filter(suits).filter(|case| filters.is_empty() || chosen(case)).collect()
    }

    /// In a worker of this suite, serves cases and ends the process. Anywhere else, returns at once.
    pub fn serve_if_worker(&self) {
        run::serve_if_worker(&self.name, &*self.target);
    }

    /// Runs the chosen cases, and tells `finished` of each as it ends.
    pub fn run(&self, finished: impl Fn(&CaseResult) + Sync) -> Report {
        self.serve_if_worker();
        let (cases, next, results) = (self.cases(), AtomicUsize::new(0), Mutex::new(Vec::new()));
        let work = || {
            loop {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some(case) = cases.get(index) else { return };
                let result = self.run_case(case);
                finished(&result);
                results.lock().push((index, result));
            }
        };
        thread::scope(|scope| (0..self.jobs.min(cases.len())).for_each(|_| drop(scope.spawn(work))));
        self.stop_workers();
        let mut results = results.into_inner();
        results.sort_by_key(|&(index, _)| index);
        let cases = results.into_iter().map(|(_, result)| result).chain(self.stale_declarations()).collect();
        Report { backend: self.name.clone(), cases }
    }

    /// Runs one case, chosen or not.
    pub fn run_case(&self, case: &Case) -> CaseResult {
        self.serve_if_worker();
        let start = Instant::now();
        let (stop, note) = match case.needs.large && !self.large {
            true => (Some(Stop::Skip("it uses over 2 GiB, and the large tier is off".into())), None),
            false => self.dispatch(case),
        };
        let known = self.known_failures.iter().find(|(name, _)| name == case.name()).map(|(_, why)| why);
        let (outcome, reason) = match (stop, known) {
            (None, None) => (Outcome::Passed, note),
            (None, Some(why)) => {
                (Outcome::Failed, Some(format!("it passed, yet is declared to fail ({why}); remove that")))
            }
            (Some(Stop::Skip(why)), _) => (Outcome::Skipped, Some(why)),
            (Some(_), Some(why)) => (Outcome::Skipped, Some(format!("known failure: {why}"))),
            (Some(Stop::Echo(why) | Stop::Fail(why)), None) => {
                (Outcome::Failed, Some(format!("{why}\n(seed {})", self.seed)))
            }
        };
        let (name, rule) = (case.name().to_owned(), case.rule().to_owned());
        CaseResult { name, rule, outcome, reason, duration: start.elapsed() }
    }

    fn dispatch(&self, case: &Case) -> (Option<Stop>, Option<String>) {
        let ranks = self.ranks.clamp(*case.needs.ranks.start(), *case.needs.ranks.end());
        let processes = matches!(case.body, Body::Team(_)) && case.needs.processes.unwrap_or(self.processes);
        let request = Request {
            case: case.name().to_owned(),
            seed: self.seed,
            ranks,
            devices: self.devices.clone(),
            soak: if case.needs.soaks { self.soak } else { Duration::ZERO },
            // Waits time out well before the case is killed, as their errors say what was awaited.
            timeout: self.deadline.map_or(TIMEOUT, |deadline| TIMEOUT.min(deadline / 3)),
            process_rank: None,
        };
        let (kind, own) = if processes { (1, &self.rank_environment[..]) } else { (0, &[][..]) };
        let pool = self.idle.lock()[kind].pop();
        let mut pool =
            pool.unwrap_or_else(|| WorkerPool::new(&self.name, &[&self.environment, own].concat()));
        let deadline = self.deadline.unwrap_or(case.needs.deadline).saturating_add(request.soak);
        let ending = (pool.run(&request, processes, deadline, !case.needs.checks), pool.take_note());
        self.idle.lock()[kind].push(pool);
        ending
    }

    /// A failure for each known failure that names no case.
    pub(crate) fn stale_declarations(&self) -> Vec<CaseResult> {
        let cases = crate::cases();
        let names = self.known_failures.iter().map(|(name, _)| name);
        let failure = |name: &String| CaseResult {
            name: name.clone(),
            rule: String::new(),
            outcome: Outcome::Failed,
            reason: Some("it is declared to fail, but no case has this name".into()),
            duration: Duration::ZERO,
        };
        names.filter(|name| cases.iter().all(|case| case.name() != *name)).map(failure).collect()
    }

    pub(crate) fn job_count(&self) -> usize {
        self.jobs
    }

    pub(crate) fn stop_workers(&self) {
        self.idle.lock().iter_mut().for_each(Vec::clear);
    }
}

impl fmt::Debug for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Suite").field("name", &self.name).field("ranks", &self.ranks).finish_non_exhaustive()
    }
}
