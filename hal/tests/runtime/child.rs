//! Running the calling test again in a process of its own, for its environment, its threads or its exit.

use std::ffi::OsStr;
use std::process::{Command, Output};

const TASK: &str = "SYMGPU_TEST_TASK";

/// In a child, what it was asked to do.
pub fn task() -> Option<String> {
    std::env::var(TASK).ok()
}

pub fn run(task: &str, settings: &[(&str, &OsStr)]) -> Output {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    command.env(TASK, task).envs(settings.iter().copied()).output().unwrap()
}

/// Runs a child that must succeed, and returns what it printed.
pub fn output(task: &str, settings: &[(&str, &OsStr)]) -> String {
    let Output { status, stdout, stderr } = run(task, settings);
    let printed = String::from_utf8_lossy(&stdout).into_owned();
    assert!(
        status.success() && printed.contains("1 passed"),
        "{printed}{}",
        String::from_utf8_lossy(&stderr)
    );
    printed
}

pub fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}
