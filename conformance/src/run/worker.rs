//! The worker's side: taking requests until the supervisor goes.

use std::io::{self, BufRead};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, process, thread};

use rustix::process::{Signal, getpid, kill_process};

use super::{Message, Request, WORKER_VARIABLE, execute};
use crate::Target;

pub(crate) fn serve_if_worker(suite: &str, target: &dyn Target) {
    if env::var_os(WORKER_VARIABLE).is_none_or(|served| served != suite) {
        return;
    }
    execute::record_panics();
    let (sender, requests) = mpsc::channel::<Request>();
    thread::spawn(move || {
        for request in io::stdin().lock().lines().map_while(|line| serde_json::from_str(&line.ok()?).ok()) {
            let _ = sender.send(request);
        }
        // The supervisor has gone. An idle worker now exits, and one that is stuck must not stay behind.
        drop(sender);
        thread::sleep(Duration::from_secs(3));
        kill_self()
    });
    let cases = crate::cases();
    for request in requests {
        send(&Message::Ended(execute::execute(&cases, &request, target)));
    }
    process::exit(0)
}

/// Reports a pass for this rank, and ends its process as `kill -9` does.
pub(crate) fn die() -> ! {
    send(&Message::Ended(None));
    kill_self()
}

/// Reports a pass for this rank, and ends its process as returning from `main` does.
pub(crate) fn exit() -> ! {
    send(&Message::Ended(None));
    process::exit(0)
}

pub(crate) fn note(text: String) {
    send(&Message::Note(text));
}

fn kill_self() -> ! {
    let _ = kill_process(getpid(), Signal::KILL);
    process::abort()
}

fn send(message: &Message) {
    let line = serde_json::to_string(message).expect("a message holds only text") + "\n";
    let mut rest = line.as_bytes();
    while !rest.is_empty() {
        match rustix::io::retry_on_intr(|| rustix::io::write(io::stdin(), rest)) {
            Ok(written) => rest = &rest[written..],
            Err(_) => kill_self(),
        }
    }
}
