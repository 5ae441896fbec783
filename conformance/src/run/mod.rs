//! Running a case in worker processes.
//!
//! A [`WorkerPool`] sends each worker one JSON line for a case over a socket, which is the worker's standard input,
//! and gets one line back. A worker serves case after case, so a driver starts once and not for each.

mod execute;
mod external;
mod pool;
mod worker;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use symgpu_team::TeamId;

pub(crate) use execute::catch;
pub(crate) use pool::WorkerPool;
pub(crate) use worker::{die, exit, note, serve_if_worker};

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
    pub timeout: Duration,
    /// Set where each rank is a process.
    pub process_rank: Option<ProcessRank>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ProcessRank {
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
