//! A case, and what it asks of the harness.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use symgpu_team::{Team, TeamOptions};

use crate::author::{Context, Verdict};

/// How long the streams and teams of a case wait, on the backend's clock.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(40);

/// One test of one rule.
#[derive(Clone)]
pub struct Case {
    name: String,
    rule: String,
    pub(crate) body: Body,
    pub(crate) needs: Needs,
}

#[derive(Clone)]
pub(crate) enum Body {
    Device(Arc<dyn Fn(&Context) -> Verdict + Send + Sync>),
    Team(Arc<TeamBody>),
}

pub(crate) type TeamBody = dyn Fn(&Context, Team) -> Verdict + Send + Sync;

#[derive(Clone)]
pub(crate) struct Needs {
    pub ranks: RangeInclusive<usize>,
    pub team_options: fn(TeamOptions) -> TeamOptions,
    pub deadline: Duration,
    /// `Some` where the ranks must be processes, or must not.
    pub processes: Option<bool>,
    pub timeouts: bool,
    pub checks: bool,
    pub destructive: bool,
    pub large: bool,
    pub soaks: bool,
}

impl Case {
    /// Its name, which starts with its area: `memory::copies_move_every_byte`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The rule of the contract that it checks: `memory.3`.
    pub fn rule(&self) -> &str {
        &self.rule
    }

    fn new(rule: u32, name: String, body: Body) -> Self {
        let needs = Needs {
            ranks: 2..=usize::MAX,
            team_options: |options| options,
            deadline: 3 * TIMEOUT,
            processes: None,
            timeouts: false,
            checks: true,
            destructive: false,
            large: false,
            soaks: false,
        };
        Self { name, rule: rule.to_string(), body, needs }
    }

    /// A case that runs once, in one process, for this rule of its area. It may form teams of threads itself.
    pub(crate) fn on_device(
        rule: u32,
        name: impl Into<String>,
        body: impl Fn(&Context) -> Verdict + Send + Sync + 'static,
    ) -> Self {
        Self::new(rule, name.into(), Body::Device(Arc::new(body)))
    }

    /// A case that runs on every rank of a team: of threads, or of processes where the suite is told so.
    pub(crate) fn on_team(
        rule: u32,
        name: impl Into<String>,
        body: impl Fn(&Context, Team) -> Verdict + Send + Sync + 'static,
    ) -> Self {
        Self::new(rule, name.into(), Body::Team(Arc::new(body)))
    }

    pub(crate) fn in_area(self, area: &str) -> Self {
        Self { name: format!("{area}::{}", self.name), rule: format!("{area}.{}", self.rule), ..self }
    }

    /// It needs exactly this many ranks.
    pub(crate) fn ranks(self, ranks: usize) -> Self {
        self.ranks_within(ranks..=ranks)
    }

    /// It takes the count in this range that is nearest to the suite's. The default is two or more.
    pub(crate) fn ranks_within(mut self, ranks: RangeInclusive<usize>) -> Self {
        self.needs.ranks = ranks;
        self
    }

    /// Its team is formed with other options.
    pub(crate) fn team_options(mut self, change: fn(TeamOptions) -> TeamOptions) -> Self {
        self.needs.team_options = change;
        self
    }

    /// A wait of its own is meant to time out, which is therefore no deadlock.
    pub(crate) fn expects_timeouts(mut self) -> Self {
        self.needs.timeouts = true;
        self
    }

    /// It races, leaks or faults on purpose, so no checker watches it and its processes serve no other case.
    pub(crate) fn unchecked(mut self) -> Self {
        self.needs.checks = false;
        self
    }

    /// It faults the device or kills a rank, which some machines cannot allow. That makes it unchecked too.
    pub(crate) fn destructive(mut self) -> Self {
        self.needs.destructive = true;
        self.unchecked()
    }

    /// Its ranks are always processes.
    pub(crate) fn processes(mut self) -> Self {
        self.needs.processes = Some(true);
        self
    }

    /// Its ranks are always threads.
    pub(crate) fn threads(mut self) -> Self {
        self.needs.processes = Some(false);
        self
    }

    /// It uses over 2 GiB, and runs only in the `large` tier.
    pub(crate) fn large(mut self) -> Self {
        self.needs.large = true;
        self.deadline(Duration::from_secs(600))
    }

    /// It goes on for as long as [`Context::soak`] says, on top of its deadline.
    pub(crate) fn soaks(mut self) -> Self {
        self.needs.soaks = true;
        self
    }

    /// Its processes are ended after this much real time.
    pub(crate) fn deadline(mut self, deadline: Duration) -> Self {
        self.needs.deadline = deadline;
        self
    }
}

impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.rule)
    }
}
