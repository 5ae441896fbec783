//! `symgpu run`, as a user calls it.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};

const SYMGPU: &str = env!("CARGO_BIN_EXE_symgpu");

fn start(arguments: &[&str]) -> Child {
    let mut command = Command::new(SYMGPU);
    command.arg("run").args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.spawn().unwrap()
}

fn script(ranks: &str, text: &str) -> Child {
    start(&["-n", ranks, "--", "sh", "-c", text])
}

/// The exit status, the sorted lines of output, and the messages. The pipes close only when every process has ended.
fn finish(child: Child) -> (Option<i32>, Vec<String>, String) {
    let Output { status, stdout, stderr } = child.wait_with_output().unwrap();
    let mut lines: Vec<_> = String::from_utf8(stdout).unwrap().lines().map(String::from).collect();
    lines.sort();
    (status.code(), lines, String::from_utf8(stderr).unwrap())
}

/// Sends a signal to the launcher once each of two ranks has printed a line, and returns what they print after it.
fn interrupt(mut child: Child, signal: Signal) -> (Option<i32>, String) {
    let (mut output, mut rest) = (BufReader::new(child.stdout.take().unwrap()), String::new());
    assert_eq!(output.by_ref().lines().take(2).count(), 2);
    kill_process(Pid::from_child(&child), signal).unwrap();
    output.read_to_string(&mut rest).unwrap();
    (finish(child).0, rest)
}

#[test]
fn ranks_get_their_numbers_and_rank_0_the_input() {
    let mut child = script("3", "echo $SYMGPU_RANK/$SYMGPU_SIZE $(cat); echo $SYMGPU_JOB >&2");
    child.stdin.take().unwrap().write_all(b"hello").unwrap();
    let (status, lines, jobs) = finish(child);
    assert_eq!((status, lines), (Some(0), ["0/3 hello", "1/3", "2/3"].map(String::from).to_vec()));
    let other_job = finish(script("1", "echo $SYMGPU_JOB >&2")).2;
    assert!(jobs == jobs[..33].repeat(3) && jobs[..33] != other_job, "{jobs}{other_job}");
}

#[test]
fn a_failing_rank_is_reported_and_ends_the_rest() {
    // The others and their children ignore SIGTERM.
    let child = script("3", "trap '' TERM; [ $SYMGPU_RANK = 1 ] && exit 7; sleep 50; echo survived");
    assert_eq!(finish(child), (Some(1), vec![], "symgpu: rank 1 exited with status 7\n".into()));
}

#[test]
fn a_killed_rank_is_reported_with_its_signal() {
    let (status, _, message) = finish(script("2", "[ $SYMGPU_RANK = 0 ] || kill -9 $$"));
    assert_eq!((status, &message[..]), (Some(1), "symgpu: rank 1 was killed by signal 9 (SIGKILL)\n"));
}

#[test]
fn signals_reach_every_rank() {
    let child = script("2", "trap 'echo got; exit 0' USR1; echo up; for _ in $(seq 500); do sleep 0.1; done");
    assert_eq!(interrupt(child, Signal::USR1), (Some(0), "got\ngot\n".into()));
}

#[test]
fn ranks_end_with_a_killed_launcher() {
    let child = script("2", "echo up; for _ in $(seq 100); do sleep 0.1; done; echo survived");
    assert_eq!(interrupt(child, Signal::KILL), (None, String::new()));
}

#[test]
fn programs_under_a_wrapper_end_with_a_killed_launcher() {
    // The first keeps the process group and loses the environment, and the second does the opposite.
    for wrapper in ["env -i", "timeout 50"] {
        let child = script("2", &format!("{wrapper} sh -c 'echo up; sleep 10; echo survived'; true"));
        assert_eq!(interrupt(child, Signal::KILL), (None, String::new()), "{wrapper}");
    }
}

#[test]
fn wrong_calls_are_refused() {
    for arguments in
        [&["-n", "0", "true"][..], &["-n", "65", "true"], &["-n", "2"], &["-n", "2", "/no/such/program"]]
    {
        let (status, _, message) = finish(start(arguments));
        assert!(status == Some(2) && !message.is_empty(), "{arguments:?}: {message}");
    }
}
