//! Running a test's body in a process of its own, as a backend loads its driver only once.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::process::{self, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::rig::Driver;

const TASK: &str = "SYMGPU_STANDIN_TASK";
const ANSWER: &str = "SYMGPU_STANDIN_ANSWER";
const PATIENCE: Duration = Duration::from_secs(60);

/// The calling test, started again.
pub struct Child {
    process: process::Child,
    folder: TempDir,
}

impl Child {
    pub fn start(driver: Driver, task: &impl Serialize, settings: &[(&str, &OsStr)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let log = File::create(folder.path().join("log")).unwrap();
        let process = Command::new(env::current_exe().unwrap())
            .args(["--exact", "--include-ignored", "--nocapture", thread::current().name().unwrap()])
            .envs(driver.environment())
            .envs(settings.iter().copied())
            .env(TASK, serde_json::to_string(task).unwrap())
            .env(ANSWER, folder.path().join("answer"))
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()
            .unwrap();
        Self { process, folder }
    }

    /// A child that hangs, crashes or gives no answer is an error, with its log.
    pub fn answer<T: DeserializeOwned>(mut self) -> Result<T, String> {
        let start = Instant::now();
        let status = loop {
            match self.process.try_wait().unwrap() {
                Some(status) => break status,
                None if start.elapsed() > PATIENCE => return Err("it hangs".into()),
                None => thread::sleep(Duration::from_millis(2)),
            }
        };
        match fs::read(self.folder.path().join("answer")) {
            Ok(answer) if status.success() => Ok(serde_json::from_slice(&answer).unwrap()),
            _ => Err(format!("{status}\n{}", fs::read_to_string(self.folder.path().join("log")).unwrap())),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// In a child, does its task and exits. Anywhere else, returns.
pub fn serve<T: DeserializeOwned, A: Serialize>(work: impl FnOnce(T) -> A) {
    if let Ok(task) = env::var(TASK) {
        let answer = work(serde_json::from_str(&task).unwrap());
        fs::write(env::var_os(ANSWER).unwrap(), serde_json::to_vec(&answer).unwrap()).unwrap();
        process::exit(0);
    }
}

/// Runs `body` in a child for each driver. It comes first in its test, and once.
pub fn on_each(drivers: &[Driver], settings: &[(&str, &str)], body: impl FnOnce(Driver)) {
    serve(body);
    let settings: Vec<_> = settings.iter().map(|&(name, value)| (name, OsStr::new(value))).collect();
    for driver in drivers {
        Child::start(*driver, driver, &settings)
            .answer::<()>()
            .unwrap_or_else(|log| panic!("{driver:?}: {log}"));
    }
}
