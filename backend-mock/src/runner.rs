//! Running a program on the mock: under the scheduler, or free.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use symgpu_hal::{Error, ErrorKind, Platform, Result};
use symgpu_team::Team;

use crate::faults::Killed;
use crate::machine::{Panic, State};
use crate::suppress::{Suppressions, Used};
use crate::trace::Trace;
use crate::work::panic_text;
use crate::{Finding, Mock, MockBackend, Operation, Report};

/// How long the other ranks go on after a panic. A failed assertion is often one half of a race, and this lets
/// the other half run before the team is aborted.
const PANIC_GRACE: Duration = Duration::from_millis(100);

/// A program that fails with no finding gets this many more schedules, one of which may show the cause.
const EXTRA_SCHEDULES: usize = 24;

/// One schedule that has run: how it ended, and what happened in it.
#[must_use]
pub struct Run<T> {
    seed: u64,
    ending: Result<Result<T>, Panic>,
    findings: Vec<Finding>,
    trace: Trace,
    printed: String,
    elapsed: u64,
    faults_fired: usize,
    thread_instructions: u64,
    suppressions: Suppressions,
    used_suppressions: Used,
}

impl<T> Run<T> {
    /// The seed that replays it.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The bugs that were found, in order.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// The calls of the safe API and the work of the streams, in the order in which they started.
    pub fn log(&self) -> &[Operation] {
        &self.trace.log
    }

    /// The log in Chrome's trace format, which Perfetto opens: a track for each thread and stream of each
    /// rank, and arrows for signals and events.
    pub fn timeline(&self) -> String {
        self.trace.timeline(self.elapsed)
    }

    /// What its kernels printed.
    pub fn printed(&self) -> &str {
        &self.printed
    }

    /// The simulated time at its end.
    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.elapsed)
    }

    /// How often an injected fault struck.
    pub fn faults_fired(&self) -> usize {
        self.faults_fired
    }

    /// The instructions that its kernels executed, counted once for each thread.
    pub fn thread_instructions(&self) -> u64 {
        self.thread_instructions
    }

    /// The names of the suppressions that matched nothing in it.
    pub fn unused_suppressions(&self) -> Vec<String> {
        self.suppressions.unused(&self.used_suppressions)
    }

    /// What [`Mock::run`] would have returned. A panic of the program is resumed here.
    pub fn into_result(self) -> Result<T> {
        self.conclude()?.map_err(Report::into_error)
    }

    /// Findings come first: the program's own error or panic most likely follows from them.
    fn conclude(self) -> Result<Result<T, Report>> {
        let Self { seed, ending, findings, .. } = self;
        if !findings.is_empty() {
            let aftermath = match ending {
                // Such an error only repeats the finding.
                Ok(Err(error)) if error.kind() == ErrorKind::DeviceLost => None,
                Ok(result) => result.err().map(|error| error.to_string()),
                Err(panic) => Some(panic_text(&*panic)),
            };
            let ended_by_mock = findings
                .iter()
                .any(|found| matches!(found, Finding::Deadlock(_) | Finding::BlockedOutside(_)));
            return Ok(Err(Report { seed, findings, aftermath: aftermath.filter(|_| !ended_by_mock) }));
        }
        let replay = format!("replay this schedule with SYMGPU_SEED={seed}");
        match ending {
            Ok(Ok(value)) => Ok(Ok(value)),
            Ok(Err(error)) => {
                eprintln!("the program failed on the mock; {replay}");
                Err(error)
            }
            Err(panic) => {
                eprintln!("the program panicked on the mock; {replay}");
                resume_unwind(panic)
            }
        }
    }
}

impl<T> std::fmt::Debug for Run<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Run")
            .field("seed", &self.seed)
            .field("findings", &self.findings)
            .finish_non_exhaustive()
    }
}

fn seed_from_environment() -> Result<Option<u64>> {
    let Some(text) = std::env::var_os("SYMGPU_SEED").filter(|text| !text.is_empty()) else { return Ok(None) };
    let seed = text.to_str().and_then(|text| text.trim().parse().ok());
    seed.map(Some).ok_or_else(|| Error::invalid(format!("SYMGPU_SEED must be a whole number, not {text:?}")))
}

impl State {
    /// Adds the findings that only the end of a run can show.
    fn add_final_findings<T>(&mut self, ending: &Result<Result<T>, Panic>) {
        self.world.findings = self.world.all_findings();
        if !self.world.findings.is_empty() {
            return;
        }
        match ending {
            Ok(Err(error)) if error.kind() == ErrorKind::Timeout => {
                self.world.findings.extend(self.stall.latest.take().map(Finding::Deadlock));
            }
            // The survivors of an injected fault need not hear of it.
            Ok(Ok(_)) if !self.world.unreported_failures.is_empty() && self.faults.fired == 0 => {
                let failures = std::mem::take(&mut self.world.unreported_failures);
                self.world.findings.extend(failures.into_iter().map(Finding::UnreportedFailure));
            }
            Ok(Ok(_)) if self.world.checks.leaks => {
                let mut leaks = self.live_resources();
                leaks.extend(self.tasks.alive().map(|task| format!("the {}", task.name)));
                self.world.findings.extend((!leaks.is_empty()).then_some(Finding::Leak(leaks)));
            }
            _ => {}
        }
    }
}

impl Mock {
    /// Runs `program` on every rank of a team, under this many schedules, and stops at the first that fails.
    ///
    /// A [`Finding`] fails it with [`ErrorKind::CheckFailed`]. The program's own error is returned as it is, and
    /// its panic is resumed, unless one of the next few schedules has a finding to explain it.
    /// Each prints or holds the seed, and with `SYMGPU_SEED` set only that schedule runs.
    ///
    /// The program is `'static` because a rank that blocks outside the HAL has to be left behind.
    pub fn explore(
        &self,
        schedules: u64,
        program: impl Fn(Team) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        self.find(schedules, program)?.map_or(Ok(()), |report| Err(report.into_error()))
    }

    /// As [`explore`](Self::explore), with the findings of the first schedule that has any as a value.
    pub fn find(
        &self,
        schedules: u64,
        program: impl Fn(Team) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Option<Report>> {
        let ranks = self.on_ranks(program);
        self.find_platform(schedules, move |platform| ranks(platform).map(drop))
    }

    /// Runs one schedule, and returns the results of the ranks that were not killed, in rank order.
    pub fn run<T: Send + 'static>(
        &self,
        program: impl Fn(Team) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        self.run_platform(self.on_ranks(program))
    }

    /// Runs one schedule, and keeps its log and its timeline, however it ends.
    pub fn record<T: Send + 'static>(
        &self,
        program: impl Fn(Team) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Run<Vec<T>>> {
        self.record_platform(self.on_ranks(program))
    }

    fn on_ranks<T: Send, F: Fn(Team) -> Result<T> + Sync>(
        &self,
        program: F,
    ) -> impl Fn(&Platform) -> Result<Vec<T>> + use<T, F> {
        let (ranks, options) = (self.ranks, self.team_options.clone());
        move |platform| {
            let killable = |team| match catch_unwind(AssertUnwindSafe(|| program(team))) {
                Ok(result) => result.map(Some),
                Err(payload) if payload.is::<Killed>() => Ok(None),
                Err(payload) => {
                    platform.sleep(PANIC_GRACE);
                    resume_unwind(payload)
                }
            };
            Ok(options.threads(platform, ranks, killable)?.into_iter().flatten().collect())
        }
    }

    /// A machine that runs free: on the real clock, for the program's own threads or processes.
    pub fn platform(&self) -> Result<Platform> {
        Ok(Platform::new(self.backend()?))
    }

    /// As [`platform`](Self::platform), for code that calls or wraps the raw traits.
    pub fn backend(&self) -> Result<Arc<MockBackend>> {
        let seed = self.first_seed().map_err(|error| error.during("Mock::backend"))?;
        MockBackend::free_running(self, seed).map(Arc::new)
    }

    /// As [`explore`](Self::explore), for a program that is given the platform and makes its own teams.
    pub fn explore_platform(
        &self,
        schedules: u64,
        program: impl Fn(&Platform) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        self.find_platform(schedules, program)?.map_or(Ok(()), |report| Err(report.into_error()))
    }

    /// As [`find`](Self::find), for a program that is given the platform.
    pub fn find_platform(
        &self,
        schedules: u64,
        program: impl Fn(&Platform) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Option<Report>> {
        if schedules == 0 {
            return Err(Error::invalid("exploring no schedule would test nothing").during("Mock::explore"));
        }
        let first = self.first_seed().map_err(|error| error.during("Mock::explore"))?;
        let schedules = if seed_from_environment()?.is_some() { 1 } else { schedules };
        let program = Arc::new(program);
        let mut runs = (0..schedules).map(|index| {
            let program = program.clone();
            self.execute(first.wrapping_add(index), false, move |platform| program(platform))
        });
        let (mut faults_fired, mut used) = (0, Used::new());
        while let Some(mut run) = runs.next().transpose()? {
            faults_fired += run.faults_fired;
            used.append(&mut run.used_suppressions);
            if run.findings.is_empty() && !matches!(run.ending, Ok(Ok(()))) {
                let mut others = runs.by_ref().take(EXTRA_SCHEDULES).flatten();
                run = others.find(|other| !other.findings.is_empty()).unwrap_or(run);
            }
            if let Err(report) = run.conclude()? {
                return Ok(Some(report));
            }
        }
        self.require_a_fault_to_strike(faults_fired).map_err(|error| error.during("Mock::explore"))?;
        self.suppressions.clone()?.warn_of_unused(&used);
        Ok(None)
    }

    /// As [`run`](Self::run), for a program that is given the platform.
    pub fn run_platform<T: Send + 'static>(
        &self,
        program: impl FnOnce(&Platform) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let seed = self.first_seed().map_err(|error| error.during("Mock::run"))?;
        let run = self.execute(seed, false, program)?;
        run.suppressions.warn_of_unused(&run.used_suppressions);
        let struck = self.require_a_fault_to_strike(run.faults_fired);
        run.into_result().and_then(|value| struck.map(|()| value).map_err(|error| error.during("Mock::run")))
    }

    /// As [`record`](Self::record), for a program that is given the platform.
    pub fn record_platform<T: Send + 'static>(
        &self,
        program: impl FnOnce(&Platform) -> Result<T> + Send + 'static,
    ) -> Result<Run<T>> {
        let seed = self.first_seed().map_err(|error| error.during("Mock::record"))?;
        self.execute(seed, true, program)
    }

    /// A misspelt call or a wrong rank would otherwise let a test of recovery pass with nothing to recover from.
    fn require_a_fault_to_strike(&self, fired: usize) -> Result<()> {
        if fired > 0 || self.faults.is_empty() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "no injected fault struck: {:?}; name a call that the rank makes, or use Mock::record to allow this",
            self.faults
        )))
    }

    fn first_seed(&self) -> Result<u64> {
        self.validate()?;
        Ok(seed_from_environment()?.unwrap_or(self.seed))
    }

    fn execute<T: Send + 'static>(
        &self,
        seed: u64,
        logged: bool,
        program: impl FnOnce(&Platform) -> Result<T> + Send + 'static,
    ) -> Result<Run<T>> {
        let backend = Arc::new(MockBackend::simulated(self, seed));
        let machine = backend.machine.clone();
        machine.observe().world.trace = logged.then(Trace::default);
        let returned = Arc::new(Mutex::new(None));
        let slot = returned.clone();
        let main = move || {
            let result = program(&Platform::new(backend));
            *slot.lock() = Some(result);
        };
        machine.spawn_task(None, Box::new(main))?;
        machine.supervise();

        let returned = returned.lock().take();
        let mut state = machine.observe();
        let ending = match (state.tasks.panic.take(), returned) {
            (Some(panic), _) if !panic.is::<Killed>() => Err(panic),
            (_, Some(result)) => Ok(result),
            _ if state.faults.fired > 0 && !state.stall.given_up => Ok(Err(Error::new(
                ErrorKind::PeerLost,
                "the program did not outlive the rank that was killed; to spare the team's set-up, choose a later call \
                 with Fault::at",
            ))),
            _ => Ok(Err(Error::new(
                ErrorKind::Timeout,
                "the program waits, with no deadline, for what never comes",
            ))),
        };
        state.add_final_findings(&ending);
        let overflowed = state.world.checker.as_ref().is_some_and(|checker| checker.overflowed());
        if overflowed && state.world.findings.is_empty() {
            let cause =
                "the run outgrew the race checker's history; test a smaller size, or turn the check off";
            return Err(Error::new(ErrorKind::LimitExceeded, cause).during("Mock::run"));
        }
        Ok(Run {
            seed,
            ending,
            findings: std::mem::take(&mut state.world.findings),
            trace: state.world.trace.take().unwrap_or_default(),
            printed: std::mem::take(&mut state.world.printed),
            elapsed: state.world.now(),
            faults_fired: state.faults.fired,
            thread_instructions: state.world.thread_instructions,
            suppressions: state.world.suppressions.clone(),
            used_suppressions: state.world.used_suppressions.clone(),
        })
    }
}
