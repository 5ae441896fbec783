//! Running one case in this process.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use parking_lot::Mutex;
use symgpu_hal::{Error, Platform, Result};
use symgpu_team::Team;

use super::{Reply, Request};
use crate::author::{Context, Stop, Verdict};
use crate::case::{Body, TIMEOUT, TeamBody};
use crate::{Case, Setup, Target};

thread_local! {
    static LAST_PANIC: Cell<Option<String>> = const { Cell::new(None) };
}

/// Keeps each panic's place, which its payload lacks.
pub(super) fn record_panics() {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        LAST_PANIC.set(Some(panic.to_string()));
        print(panic);
    }));
}

pub(super) fn execute(cases: &[Case], request: &Request, target: &dyn Target) -> Reply {
    let Some(case) = cases.iter().find(|case| case.name() == request.case) else {
        return Some(Stop::Fail("the worker is another build, which lacks this case".into()));
    };
    let setup = Setup {
        seed: request.seed,
        ranks: request.ranks,
        devices: request.devices.clone(),
        processes: request.process_rank.is_some(),
        expects_timeouts: case.needs.timeouts,
        checks: case.needs.checks,
        destructive: case.needs.destructive,
        large: case.needs.large,
    };
    if let Some(excuse) = target.excuse(&setup) {
        return Some(Stop::Skip(excuse));
    }
    let run = Arc::new(Run { case: case.clone(), request: request.clone(), stop: Mutex::default() });
    let ran = Arc::new(Mutex::new(false));
    let (shared, job_ran) = (run.clone(), ran.clone());
    let result = catch(|| {
        let job = Arc::new(move |platform: &Platform| {
            *job_ran.lock() = true;
            shared.on(platform)
        });
        target.run(&setup, job).map_err(|error| Stop::Fail(error.to_string()))
    });
    let stop = run.stop.lock().take();
    match (stop, result) {
        (None, Ok(())) if !*ran.lock() => Some(Stop::Fail("the target did not run the case".into())),
        (None, result) => result.err(),
        // A checker's report explains a failure better than its symptom does.
        (Some(Stop::Fail(symptom) | Stop::Echo(symptom)), Err(Stop::Fail(report)))
            if !symptom.contains(&report) && !report.contains(STOPPED) =>
        {
            Some(Stop::Fail(format!("{symptom}\n{report}")))
        }
        (stop, _) => stop,
    }
}

const STOPPED: &str = "the case stopped early";

struct Run {
    case: Case,
    request: Request,
    stop: Mutex<Reply>,
}

impl Run {
    fn on(&self, platform: &Platform) -> Result<()> {
        match &self.case.body {
            Body::Device(body) => self.note(catch(|| body(&Context::new(platform, &self.request, None))))?,
            Body::Team(body) => self.on_team(platform, &**body)?,
        }
        if self.case.needs.checks {
            platform.settle(TIMEOUT)?;
        }
        Ok(())
    }

    fn on_team(&self, platform: &Platform, body: &TeamBody) -> Result<()> {
        let options =
            (self.case.needs.team_options)(Context::new(platform, &self.request, None).team_options());
        let on_rank = |team: Team| {
            let (rank, context) = (team.rank(), Context::new(platform, &self.request, Some(team.rank())));
            self.note(catch(|| body(&context, team)).map_err(|stop| stop.within(format!("rank {rank}"))))
        };
        let result = match &self.request.process_rank {
            None => options.threads(platform, self.request.ranks, on_rank).map(drop),
            Some(process_rank) => options
                .join(platform, &process_rank.team, process_rank.rank, self.request.ranks)
                .and_then(on_rank),
        };
        match result {
            Err(error) if error.cause() != STOPPED => self.note(Err(error.into())),
            result => result,
        }
    }

    fn note(&self, verdict: Verdict) -> Result<()> {
        verdict.map_err(|stop| {
            stop.merge_into(&mut self.stop.lock());
            Error::invalid(STOPPED)
        })
    }
}

/// Turns a panic into a failure.
pub(crate) fn catch<T>(body: impl FnOnce() -> Verdict<T>) -> Verdict<T> {
    panic::catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| Err(Stop::Fail(LAST_PANIC.take().unwrap_or_else(|| "a thread panicked".into()))))
}
