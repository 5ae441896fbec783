//! Compiles kernels to AMD code objects, with ROCm's libraries and no GPU.
//!
//! `compile ARCHITECTURE FOLDER [FILE...]` writes `FOLDER/NAME.hsaco` for each file, which may include the
//! device header. With no file, it compiles the library's own kernels.

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;
use std::{env, fs};

use symgpu_kernels::{DeviceCode, source_with_header};
use symgpu_rocm::Rocm;

fn compile(architecture: &str, folder: &Path, files: &[String]) -> Result<(), Box<dyn Error>> {
    let mut sources = Vec::new();
    for file in files {
        let text = fs::read_to_string(file).map_err(|error| format!("cannot read {file}: {error}"))?;
        sources.push(source_with_header(
            Path::new(file).file_name().unwrap_or_default().to_string_lossy(),
            text,
        ));
    }
    if files.is_empty() {
        // HIP has no multicast, so those kernels never run there.
        sources.extend(
            DeviceCode::all().filter(|code| !code.name().contains("multimem")).map(|code| code.source()),
        );
    }
    fs::create_dir_all(folder)?;
    for source in sources {
        let output = folder.join(&source.name).with_extension("hsaco");
        fs::write(&output, Rocm::compile_for(architecture, &source)?)?;
        println!("{}", output.display());
    }
    Ok(())
}

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [architecture, folder, files @ ..] = &arguments[..] else {
        eprintln!("usage: compile ARCHITECTURE FOLDER [FILE...]");
        return ExitCode::from(2);
    };
    compile(architecture, Path::new(folder), files).map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
