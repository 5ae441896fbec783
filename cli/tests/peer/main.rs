//! `bench --peer`, on the stand-in driver, with a small library that has NCCL's API.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

/// Cargo puts the shared library beside the tests.
fn driver() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libsymgpu_standin.so")
}

fn folder_with_libraries() -> tempfile::TempDir {
    let (folder, source) =
        (tempfile::tempdir().unwrap(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/peer/library.c"));
    for (name, define) in [("right.so", "-DRIGHT"), ("wrong.so", "-DWRONG")] {
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", define, source, "-o", name])
            .arg(driver());
        assert!(cc.current_dir(&folder).status().unwrap().success());
    }
    folder
}

fn bench(folder: &Path, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_symgpu"));
    command.args(format!("bench --ranks 3 -b 1K -e 2K -n 1 -w 1 --json rows.json {arguments}").split(' '));
    command
        .env("SYMGPU_BACKEND", "cuda")
        .env("SYMGPU_CUDA_LIBRARY", driver())
        .env("SYMGPU_CACHE_DIR", folder);
    command.current_dir(folder).output().unwrap()
}

fn report(folder: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(folder.join("rows.json")).unwrap()).unwrap()
}

#[test]
fn a_peer_is_timed_and_checked_beside_symgpu() {
    let folder = folder_with_libraries();
    let ran = bench(folder.path(), "all-reduce --peer Theirs=./right.so --plot sweep.svg");
    assert!(ran.status.success(), "{ran:?}");
    let peer = &report(folder.path())["peers"][0];
    assert_eq!((&peer["name"], &peer["rows"][1]["bytes"]), (&"Theirs".into(), &2048.into()));
    assert!(std::fs::read_to_string(folder.path().join("sweep.svg")).unwrap().contains(">Theirs<"));

    let ran = bench(folder.path(), "all-reduce --ordinary --peer ./right.so --peer ./wrong.so");
    assert!(
        ran.status.code() == Some(1) && String::from_utf8_lossy(&ran.stderr).contains("wrong.so"),
        "{ran:?}"
    );
    let peers = &report(folder.path())["peers"];
    assert_eq!((&peers[0]["rows"][0]["wrong"], &peers[1]["rows"][0]["wrong"]), (&0.into(), &3.into()));
}

#[test]
fn a_peer_that_cannot_run_is_refused_with_the_reason() {
    let folder = folder_with_libraries();
    for (arguments, status, words) in [
        ("all-reduce --peer ./absent.so", 1, "absent.so"),
        ("all-reduce --peer libc.so.6", 1, "no function ncclGetUniqueId"),
        ("all-gather --peer ./right.so", 1, "no ncclAllGather"),
        ("all-reduce -d bf16 --peer ./right.so", 1, "ncclAllReduce returned status 4"),
        ("all-reduce --peer ./right.so --backend mock", 2, "needs a GPU"),
        ("barrier --peer ./right.so", 2, "NCCL's API has no barrier"),
        ("all-reduce --peer name=", 2, "NAME=PATH"),
    ] {
        let ran = bench(folder.path(), arguments);
        let said = String::from_utf8_lossy(&ran.stderr);
        assert!(ran.status.code() == Some(status) && said.contains(words), "{arguments}: {ran:?}");
    }
}
