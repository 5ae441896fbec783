//! What the tests share.

use symgpu_hal::extend::Usage;
use symgpu_hal::raw::WordOp;
use symgpu_hal::{Argument, Device, Kernel, Launch, Platform, Result, Stream};
use symgpu_mock::{Finding, Mock};

pub const PTX: &str = include_str!("kernels.ptx");

pub fn kernel(device: &Device, name: &str) -> Result<Kernel> {
    device
        .load_ptx(if name.ends_with("_all") || name == "load_sum" {
            include_str!("multimem.ptx")
        } else {
            PTX
        })?
        .kernel(name)
}

#[track_caller]
pub fn launch_grid(stream: &Stream, name: &str, shape: Launch, arguments: &[&dyn Argument]) -> Result<()> {
    let kernel = kernel(stream.device(), name)?;
    // SAFETY: the mock checks every access, and some tests break the rules on purpose.
    unsafe { stream.launch(&kernel, shape, arguments) }
}

/// Launches one thread.
#[track_caller]
pub fn launch(stream: &Stream, name: &str, arguments: &[&dyn Argument]) -> Result<()> {
    launch_grid(stream, name, Launch::new(1, 1), arguments)
}

#[track_caller]
pub fn word_op(stream: &Stream, op: WordOp) -> Result<()> {
    // SAFETY: as for `launch_grid`.
    stream.submit("word_op", &Usage::new(), |backend, raw| unsafe { backend.word_ops(raw, &[op]) })
}

pub fn first_stream(platform: &Platform) -> Result<Stream> {
    platform.device(0)?.stream()
}

/// The first finding of a program that has a bug.
pub fn finding(mock: Mock, program: impl Fn(&Platform) -> Result<()> + Send + Sync + 'static) -> Finding {
    let report = mock.find_platform(20, program).expect("the run ends").expect("the bug is found");
    println!("{report}");
    report.findings[0].clone()
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    parts.iter().for_each(|part| assert!(text.contains(part), "`{part}` is missing from:\n{text}"));
}

/// Runs one test of this program in a child process.
pub fn child(test: &str) -> std::process::Command {
    let mut command = std::process::Command::new(std::env::current_exe().expect("the program has a path"));
    command.args(["--exact", test, "--nocapture"]).env("SYMGPU_TEST_CHILD", "1");
    command
}

pub fn is_child() -> bool {
    std::env::var_os("SYMGPU_TEST_CHILD").is_some()
}
