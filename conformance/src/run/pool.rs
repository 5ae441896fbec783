//! The supervisor's side: starting workers, waiting for them, and ending those that cannot be trusted.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{env, thread};

use parking_lot::Mutex;
use symgpu_team::TeamId;

use super::{Message, ProcessRank, Reply, Request, WORKER_VARIABLE};
use crate::author::Stop;

/// How long the other ranks get to end once one has failed.
const GRACE: Duration = Duration::from_secs(3);
/// How long a disconnected worker gets to exit by itself.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// How much of a worker's latest output is kept for a failure's reason.
const OUTPUT_KEPT: usize = 4000;

/// The workers that run one case at a time.
pub(crate) struct WorkerPool {
    suite: String,
    environment: Vec<(OsString, OsString)>,
    workers: Vec<Worker>,
    messages: (Sender<WorkerMessage>, Receiver<WorkerMessage>),
    /// Whether a worker has gone while no case waited for it.
    has_lost_worker: bool,
    note: Option<String>,
}

/// A worker's index, and what came from it.
type WorkerMessage = (usize, Message);

struct Worker {
    child: Child,
    socket: UnixStream,
    output: Arc<Mutex<Vec<u8>>>,
}

impl WorkerPool {
    pub fn new(suite: &str, environment: &[(OsString, OsString)]) -> Self {
        let (suite, environment) = (suite.to_owned(), environment.to_vec());
        Self {
            suite,
            environment,
            workers: Vec::new(),
            messages: mpsc::channel(),
            has_lost_worker: false,
            note: None,
        }
    }

    /// Workers are replaced after a failure, and after a case that `taints` them with a leak or a fault.
    pub fn run(&mut self, request: &Request, processes: bool, deadline: Duration, taints: bool) -> Reply {
        let count = if processes { request.ranks } else { 1 };
        let mut stop = match self.start(request, processes, count) {
            Ok(()) => self.collect_replies(count, deadline),
            Err(error) => Some(Stop::Fail(format!("cannot start a worker process: {error}"))),
        };
        match &mut stop {
            Some(Stop::Skip(_)) | None if !taints => {}
            Some(Stop::Fail(reason) | Stop::Echo(reason)) => reason.push_str(&self.end_workers(count)),
            Some(Stop::Skip(_)) | None => drop(self.end_workers(count)),
        }
        stop
    }

    fn start(&mut self, request: &Request, processes: bool, count: usize) -> io::Result<()> {
        // Between cases, a message can only say that a worker has gone.
        if self.has_lost_worker || self.messages.1.try_recv().is_ok() {
            self.end_workers(0);
        }
        while self.workers.len() < count {
            self.workers.push(self.spawn_worker()?);
        }
        let team = processes.then(TeamId::new).transpose().map_err(io::Error::other)?;
        for (rank, worker) in self.workers[..count].iter_mut().enumerate() {
            worker.output.lock().clear();
            let process_rank = team.map(|team| ProcessRank { rank, team });
            let line = serde_json::to_string(&Request { process_rank, ..request.clone() })? + "\n";
            // A worker that is gone is reported when its socket closes.
            let _ = worker.socket.write_all(line.as_bytes());
        }
        Ok(())
    }

    /// The text that the last case asked to show beside its pass.
    pub fn take_note(&mut self) -> Option<String> {
        self.note.take()
    }

    fn collect_replies(&mut self, count: usize, mut limit: Duration) -> Reply {
        let (mut pending, mut worst): (Vec<_>, Reply) = ((0..count).collect(), None);
        let start = Instant::now();
        while !pending.is_empty() {
            let Ok((index, message)) = self.messages.1.recv_timeout(limit.saturating_sub(start.elapsed()))
            else {
                let who = if count == 1 { String::new() } else { format!(" on ranks {pending:?}") };
                let hang = Stop::Fail(format!("it did not end within {limit:?}{who}"));
                return worst.filter(|stop| !matches!(stop, Stop::Skip(_))).or(Some(hang));
            };
            let reply = match message {
                Message::Note(note) => {
                    self.note = Some(note);
                    continue;
                }
                _ if !pending.contains(&index) => {
                    self.has_lost_worker = true;
                    continue;
                }
                Message::Ended(reply) => reply,
                Message::Gone => {
                    let who = if count == 1 { "the process".into() } else { format!("rank {index}") };
                    Some(Stop::Fail(format!("{who} crashed ({})", self.workers[index].end(EXIT_TIMEOUT))))
                }
            };
            pending.retain(|&waited| waited != index);
            if let Some(stop) = reply {
                if matches!(stop, Stop::Fail(_)) {
                    limit = limit.min(start.elapsed() + GRACE);
                }
                stop.merge_into(&mut worst);
            }
        }
        worst
    }

    /// Kills all workers, and returns what the first `count` printed during the case.
    fn end_workers(&mut self, count: usize) -> String {
        let mut printed = String::new();
        self.workers.iter_mut().for_each(|worker| drop(worker.child.kill()));
        for (index, mut worker) in self.workers.drain(..).enumerate() {
            worker.end(Duration::ZERO);
            // The thread that reads the pipe drops its reference once it has read everything.
            wait_until(Duration::from_millis(200), || Arc::strong_count(&worker.output) == 1);
            let output = String::from_utf8_lossy(&worker.output.lock()).trim().to_owned();
            if index < count && !output.is_empty() {
                printed += &format!("\noutput of process {index}:\n{output}");
            }
        }
        (self.messages, self.has_lost_worker) = (mpsc::channel(), false);
        printed
    }

    fn spawn_worker(&self) -> io::Result<Worker> {
        // Workers that start workers could multiply without end.
        if env::var_os(WORKER_VARIABLE).is_some() {
            return Err(io::Error::other(
                "this is a worker itself; call serve_if_worker on every suite first",
            ));
        }
        let ((socket, theirs), (mut pipe, output_end)) = (UnixStream::pair()?, io::pipe()?);
        let replies = BufReader::new(socket.try_clone()?);
        let child = Command::new(env::current_exe()?)
            .args(env::args_os().skip(1))
            .envs(self.environment.iter().cloned())
            // The request carries the seed, which the variable would override.
            .env_remove("SYMGPU_SEED")
            .env(WORKER_VARIABLE, &self.suite)
            .stdin(OwnedFd::from(theirs))
            .stdout(output_end.try_clone()?)
            .stderr(output_end)
            .spawn()?;
        let worker = Worker { child, socket, output: Arc::default() };

        let (index, messages) = (self.workers.len(), self.messages.0.clone());
        thread::Builder::new().spawn(move || {
            for message in replies.lines().map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
                let _ = messages.send((index, message));
            }
            let _ = messages.send((index, Message::Gone));
        })?;
        let output = worker.output.clone();
        thread::Builder::new().spawn(move || {
            let mut chunk = [0; 4096];
            while let Ok(read @ 1..) = pipe.read(&mut chunk) {
                let mut output = output.lock();
                output.extend_from_slice(&chunk[..read]);
                let excess = output.len().saturating_sub(OUTPUT_KEPT);
                output.drain(..excess);
            }
        })?;
        Ok(worker)
    }
}

impl Drop for WorkerPool {
    fn drop(&mut self) {
        self.workers.iter().for_each(Worker::disconnect);
    }
}

impl Worker {
    fn disconnect(&self) {
        // It fails only if the worker has gone already.
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
    }

    /// Gives the process `timeout` to exit, kills it if it has not, and says how it ended.
    fn end(&mut self, timeout: Duration) -> String {
        self.disconnect();
        if !wait_until(timeout, || !matches!(self.child.try_wait(), Ok(None))) {
            let _ = self.child.kill();
        }
        self.child.wait().map_or_else(|error| error.to_string(), |status| status.to_string())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.end(EXIT_TIMEOUT);
    }
}

fn wait_until(limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if start.elapsed() >= limit {
            return false;
        }
        thread::sleep(Duration::from_millis(1));
    }
    true
}
