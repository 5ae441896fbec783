//! Feeds damaged copies of PTX files to the parser and the interpreter, and saves any that panics.

#[path = "../tests/interpreter/machine.rs"]
mod machine;
#[path = "../tests/interpreter/mutate.rs"]
mod mutate;

use std::path::PathBuf;
use std::process::ExitCode;
use std::{fs, io, panic};

use clap::Parser;

#[derive(Parser)]
#[command(about = "Fuzzes the PTX parser and interpreter")]
struct Options {
    /// The seed of the first case.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[arg(long, default_value_t = 100_000)]
    cases: u64,
    /// PTX files to start from; small ones work best.
    #[arg(required = true)]
    files: Vec<PathBuf>,
}

fn main() -> io::Result<ExitCode> {
    let options = Options::parse();
    let corpus = options.files.iter().map(fs::read).collect::<io::Result<Vec<_>>>()?;
    let (mut parsed, mut ran, mut panics) = (0, 0, 0);
    for seed in (options.seed..).take(options.cases as usize) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let [original, other] = [(); 2].map(|()| &corpus[rng.usize(..corpus.len())]);
        let text = mutate::mutate(original, if rng.bool() { original } else { other }, &mut rng);
        match panic::catch_unwind(|| mutate::exercise(&text)) {
            Ok(None) => {}
            Ok(Some(kernels)) => (parsed, ran) = (parsed + 1, ran + kernels),
            Err(_) => {
                fs::write(format!("panic-{seed}.ptx"), text)?;
                panics += 1;
            }
        }
    }
    println!("{} cases, {parsed} parsed, {ran} kernels ran, {panics} panicked", options.cases);
    Ok(ExitCode::from(u8::from(panics != 0)))
}
