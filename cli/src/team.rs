//! The team on which `bench` and `tune` measure.

use std::io::{self, Write};
use std::process::Command;

use symgpu::{Backend, Job, NodeTransport, Platform, Team, TeamOptions};

use crate::failure::Outcome;
use crate::target::Target;

/// Runs `body` on every rank, and then `finish` with the result of this process's first rank.
///
/// For ranks that are processes, and outside a job, it starts this program again for each and returns their outcome.
pub fn on_ranks<T: Send>(
    target: &Target,
    backend: Backend,
    platform: &Platform,
    body: impl Fn(&Team) -> symgpu::Result<T> + Sync,
    finish: impl FnOnce(T) -> Outcome,
) -> Outcome {
    let mut options = TeamOptions::new().transport(target.transport);
    let mut devices = platform.device_count();
    if !target.devices.is_empty() {
        (options, devices) = (options.devices(target.devices.iter().copied()), target.devices.len());
    }
    let ranks = target.ranks.map_or(devices.clamp(2, symgpu::MAX_RANKS), usize::from);
    if !target.processes {
        return finish(options.threads(platform, ranks, |team| body(&team))?.swap_remove(0));
    }
    if Job::from_env()?.is_some() {
        let result = body(&options.from_env(platform)?)?;
        return finish(result);
    }
    let program = std::env::current_exe()?;
    crate::run::launch(ranks, |_| {
        let mut command = Command::new(&program);
        command.args(std::env::args_os().skip(1)).env("SYMGPU_BACKEND", backend.name());
        command
    })
}

/// Prints on rank 0. A closed output must not stop that rank alone, so errors are ignored.
pub fn print(team: &Team, line: &str) {
    drop((team.rank() == 0).then(|| writeln!(io::stdout(), "{line}")));
}

/// How the ranks are placed, in words.
pub fn placement(team: &Team) -> String {
    let kind = if team.is_one_process() { "threads" } else { "processes" };
    let caveat = if team.platform().name() == Backend::Mock.name() {
        "on the mock, whose times say nothing about hardware"
    } else if team.most_ranks_on_a_card() > 1 {
        "that share a GPU, so this is no multi-GPU figure"
    } else {
        "with a device each"
    };
    let transport = match team.transport() {
        NodeTransport::Host => format!(", through host memory ({})", team.transport_reason()),
        _ => String::new(),
    };
    format!("{} ranks as {kind} {caveat}{transport}", team.size())
}
