//! Running a case in worker processes.
//!
//! A [`Crew`] sends each worker one JSON line for a case over a socket, which is the worker's standard input,
//! and gets one line back. A worker serves case after case, so a driver starts once and not for each.

mod crew;
mod execute;
mod guest;
mod worker;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use symgpu_hal::TeamId;

pub(crate) use crew::Crew;
pub(crate) use execute::catch;
pub(crate) use worker::{die, note, serve_if_worker};

use crate::author::Stop;

/// In a worker, the name of the suite that it serves.
const WORKER_VARIABLE: &str = "SYMGPU_CHECK_WORKER";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Request {
    pub case: String,
    pub seed: u64,
    pub ranks: usize,
    pub devices: Vec<usize>,
    pub soak: Duration,
    /// How long its streams and its team wait.
    pub patience: Duration,
    /// Set where each rank is a process.
    pub member: Option<Member>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Member {
    pub rank: usize,
    pub team: TeamId,
}

/// How a case ended. `None` is a pass.
type Reply = Option<Stop>;

/// What comes from a worker.
#[derive(Serialize, Deserialize)]
enum Message {
    /// Something to show beside a pass.
    Note(String),
    Ended(Reply),
    /// Its socket has closed.
    Gone,
}
