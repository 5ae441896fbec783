//! Threads for the calls that wait for other ranks' hosts, so that one thread can drive several ranks.
//!
//! A thread that forms teams counts as one rank of its device. So the threads stay, and each device's first idle one is used.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};

use parking_lot::Mutex;
use symgpu::{Error, Result};

use crate::status::contain;

pub type Task = Box<dyn FnOnce() -> Result<()> + Send>;

struct Worker {
    device: usize,
    is_busy: Arc<AtomicBool>,
    tasks: Sender<(Task, Sender<Result<()>>)>,
}

static WORKERS: Mutex<Vec<Worker>> = Mutex::new(Vec::new());

/// Starts `task`, and returns where its outcome arrives.
pub fn start(device: usize, task: Task) -> Result<Receiver<Result<()>>> {
    let mut workers = WORKERS.lock();
    let idle =
        workers.iter().position(|worker| worker.device == device && !worker.is_busy.load(Ordering::Acquire));
    if idle.is_none() {
        workers.push(spawn(device)?);
    }
    let (worker, (reply, outcome)) = (&workers[idle.unwrap_or(workers.len() - 1)], channel());
    worker.is_busy.store(true, Ordering::Release);
    worker.tasks.send((task, reply)).map_err(Error::other)?;
    Ok(outcome)
}

fn spawn(device: usize) -> Result<Worker> {
    let ((tasks, queue), is_busy) = (channel::<(Task, Sender<_>)>(), Arc::new(AtomicBool::new(false)));
    let busy = is_busy.clone();
    std::thread::Builder::new().name("symgpu nccl".into()).spawn(move || {
        for (task, reply) in queue {
            let outcome = contain(task);
            busy.store(false, Ordering::Release);
            // Nobody listens for a call that does not block.
            let _ = reply.send(outcome);
        }
    })?;
    Ok(Worker { device, is_busy, tasks })
}
