//! `symgpu check`, as a user calls it.

use std::process::Command;

use serde_json::{Value, json};

/// The exit status, the output and the messages.
fn check(arguments: &[&str]) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_symgpu"));
    let output = command.arg("check").args(arguments).env_remove("SYMGPU_SEED").output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[test]
fn a_run_ends_with_its_counts_and_writes_its_results() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("results.json");
    let (status, output, _) =
        check(&["--backend", "mock", "--seed", "7", "--json", path.to_str().unwrap(), "memory.7"]);
    assert_eq!((status, output.lines().last()), (0, Some("1 passed, 0 failed, 0 skipped")));
    let case = json!({"name": "memory::zero_lengths_succeed", "rule": "memory.7", "outcome": "passed", "reason": null});
    let written: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    assert_eq!(written, json!({"backend": "mock", "cases": [case]}));
}

#[test]
fn a_skip_gives_its_reason_and_is_no_pass() {
    let (status, output, _) = check(&["--backend", "mock", "--devices", "0", "device.5"]);
    assert_eq!((status, output.lines().last()), (0, Some("0 passed, 0 failed, 2 skipped")));
    assert!(output.contains("it needs two devices"), "{output}");
}

#[test]
fn ranks_can_be_processes() {
    let (status, output, _) = check(&["--backend", "mock", "--processes", "--ranks", "3", "soak"]);
    assert_eq!(status, 0, "{output}");
    assert!(output.contains("collectives on 3 ranks"), "{output}");
}

#[test]
fn the_name_of_an_area_chooses_that_area_alone() {
    let (status, output, _) = check(&["--list", "event"]);
    assert!(status == 0 && output.lines().count() > 10, "{output}");
    assert!(output.lines().all(|line| line.starts_with("event::") && line.contains(" event.")), "{output}");
}

#[test]
fn a_wrong_call_runs_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let unwritable = folder.path().join("missing/results.json");
    let calls: [(&[&str], &str); 4] = [
        (&["no such case"], "no case matches"),
        (&["--ranks", "65"], "65"),
        (&["--devices", "99"], "--devices"),
        (&["--json", unwritable.to_str().unwrap()], "cannot write"),
    ];
    for (arguments, cause) in calls {
        let (status, output, messages) = check(&[&["--backend", "mock"], arguments].concat());
        assert!(status == 2 && output.is_empty() && messages.contains(cause), "{arguments:?}: {messages}");
    }
}
