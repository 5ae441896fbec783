//! Killing a whole job, also when the launcher itself has been killed.
//!
//! The parent-death signal reaches only the launcher's own children, not the programs that a wrapper script starts.
//! So a guard process reads a pipe that only the launcher holds open, and kills the job when the pipe closes.

use std::io::{self, BufRead, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};

use rustix::process::{self, Pid, Signal};
use symgpu::TeamId;

use crate::failure::Outcome;

#[derive(clap::Args)]
pub struct Args {
    job: TeamId,
}

/// The launcher's handle of the guard process. Dropping it ends the guard and leaves the job alone.
pub struct Guard(Child);

impl Guard {
    pub fn start(job: TeamId) -> io::Result<Self> {
        // Under this name and in a group of its own, it survives `killall symgpu` and a signal to the launcher's group.
        Command::new("/proc/self/exe")
            .args(["run-guard", &job.to_string()])
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .map(Self)
    }

    /// Adds the process group that `rank` leads to what the guard kills.
    pub fn watch(&mut self, rank: &Child) -> io::Result<()> {
        let line = format!("{}\n", rank.id());
        self.0.stdin.as_mut().map_or(Ok(()), |pipe| pipe.write_all(line.as_bytes()))
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The guard process.
pub fn run(args: &Args) -> Outcome {
    let lines = io::stdin().lock().lines().map_while(Result::ok);
    let groups: Vec<_> = lines.filter_map(|line| Pid::from_raw(line.parse().ok()?)).collect();
    for group in groups {
        let _ = process::kill_process_group(group, Signal::KILL);
    }
    kill_by_environment(args.job);
    Ok(ExitCode::SUCCESS)
}

/// Kills the processes that inherited the job's id. That finds those which `timeout` or `setsid` took out of their
/// rank's process group.
pub fn kill_by_environment(job: TeamId) {
    let setting = format!("SYMGPU_JOB={job}");
    let inherited = |entry: std::fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let environment = std::fs::read(entry.path().join("environ")).ok()?;
        environment.split(|&byte| byte == 0).any(|one| one == setting.as_bytes()).then_some(pid)
    };
    for pid in std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(inherited) {
        let _ = process::kill_process(pid, Signal::KILL);
    }
}
