//! Killing a whole job, also when the launcher itself has been killed.
//!
//! The parent-death signal reaches only the launcher's own children, not the programs that a wrapper script starts.
//! So a guard process reads a pipe that only the launcher holds open, and kills the job when the pipe closes.

use std::collections::HashSet;
use std::io::{self, Read};
use std::os::fd::AsFd;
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

    /// Has the process of `command` add its group to what the guard kills, before it can start anything.
    pub fn watch(&self, command: &mut Command) -> io::Result<()> {
        let pipe = self.0.stdin.as_ref().ok_or(io::ErrorKind::BrokenPipe)?.as_fd().try_clone_to_owned()?;
        let announce = move || {
            rustix::io::write(&pipe, &process::getpid().as_raw_pid().to_ne_bytes())?;
            Ok(())
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(announce) };
        Ok(())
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
    let mut groups = Vec::new();
    let _ = io::stdin().read_to_end(&mut groups);
    for group in groups.as_chunks().0.iter().filter_map(|&bytes| Pid::from_raw(i32::from_ne_bytes(bytes))) {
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
    // All are stopped first, so that none starts another unseen, or goes on with its script when its child dies.
    let mut stopped = HashSet::new();
    loop {
        let found = std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(inherited);
        let new = found.filter(|&pid| pid != process::getpid() && stopped.insert(pid));
        if new.inspect(|&pid| _ = process::kill_process(pid, Signal::STOP)).count() == 0 {
            break;
        }
    }
    for pid in stopped {
        let _ = process::kill_process(pid, Signal::KILL);
    }
}
