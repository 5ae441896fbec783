//! `symgpu ptx`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use symgpu_ptx::Module;

use crate::failure::{Failure, Outcome};

/// Past the parser's own limit, which then gives the reason.
const MOST_BYTES: u64 = (256 << 20) + 1;

#[derive(clap::Args)]
pub struct Args {
    /// PTX text, as `nvcc -ptx` writes it
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

pub fn run(args: &Args) -> Outcome {
    let mut out = io::stdout().lock();
    let (mut all_run, mut unreadable) = (true, Vec::new());
    for path in &args.files {
        match read(path) {
            Ok(text) => all_run &= survey(&mut out, path, &text)?,
            Err(error) => unreadable.push(format!("cannot read {}: {error}", path.display())),
        }
    }
    if !unreadable.is_empty() {
        return Err(Failure::Usage(unreadable.join("\n")));
    }
    Ok(if all_run { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Reads just enough of an oversized file for the parser to refuse it.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    File::open(path)?.take(MOST_BYTES).read_to_end(&mut text)?;
    Ok(text)
}

fn survey(out: &mut impl Write, path: &Path, text: &[u8]) -> io::Result<bool> {
    let path = path.display();
    let module = match Module::parse(text) {
        Ok(module) => module,
        Err(error) => return writeln!(out, "{path}: {error}").map(|()| false),
    };
    let (mut kernels, mut runnable) = (0, 0);
    for (name, outcome) in module.survey() {
        kernels += 1;
        runnable += usize::from(outcome.is_ok());
        match outcome {
            Ok(_) => writeln!(out, "{path}: {name}: ok")?,
            Err(error) => writeln!(out, "{path}: {name}: cannot run: {error}")?,
        }
    }
    writeln!(out, "{path}: {runnable} of {kernels} kernels can run")?;
    Ok(runnable == kernels)
}
