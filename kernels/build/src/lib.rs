//! Compiles CUDA source with symgpu's device header to PTX, which NVIDIA GPUs and the mock both run.
//!
//! ```no_run
//! // In build.rs:
//! symgpu_build::Ptx::new("src/scale.cu").option("-DWIDTH=4").build()?;
//! # Ok::<_, symgpu_build::Error>(())
//! ```
//!
//! The crate then has the PTX as `include_str!(concat!(env!("OUT_DIR"), "/scale.ptx"))`. No GPU is needed, only
//! one of the [compilers](Compiler).

mod compiler;

use std::path::{Path, PathBuf};
use std::{env, fs, io};

pub use compiler::Compiler;
pub use symgpu_hal::{Error, ErrorKind, Result};

/// One source file to compile.
#[derive(Clone, Debug)]
pub struct Ptx {
    source: PathBuf,
    target: u32,
    includes: Vec<PathBuf>,
    options: Vec<String>,
    compiler: Option<Compiler>,
    out_dir: Option<PathBuf>,
}

impl Ptx {
    /// The file may `#include "symgpu.cuh"`, and files beside itself.
    pub fn new(source: impl Into<PathBuf>) -> Self {
        let source = source.into();
        let beside =
            source.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        Self {
            includes: vec![beside.into()],
            source,
            target: 75,
            options: Vec::new(),
            compiler: None,
            out_dir: None,
        }
    }

    /// Sets the oldest architecture that is to run it. The default, 75, is the oldest that CUDA 13 compiles for.
    #[must_use]
    pub fn target(mut self, target: u32) -> Self {
        self.target = target;
        self
    }

    /// Adds a folder to look for includes in.
    #[must_use]
    pub fn include(mut self, folder: impl Into<PathBuf>) -> Self {
        self.includes.push(folder.into());
        self
    }

    /// Adds an option. All compilers know `-DNAME=VALUE`; for others, choose the [compiler](Self::compiler).
    #[must_use]
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }

    /// Uses this compiler, and not the first that is found.
    #[must_use]
    pub fn compiler(mut self, compiler: Compiler) -> Self {
        self.compiler = Some(compiler);
        self
    }

    /// Writes into this folder, and not into Cargo's `OUT_DIR`.
    #[must_use]
    pub fn out_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.out_dir = Some(folder.into());
        self
    }

    /// Compiles `NAME.cu` to `NAME.ptx`, whose path it returns, and tells Cargo when to do so again.
    ///
    /// A mistake in the source gives [`ErrorKind::InvalidKernel`] with the compiler's log, and a machine with no
    /// compiler [`ErrorKind::Unavailable`].
    pub fn build(&self) -> Result<PathBuf> {
        self.compile().map_err(|error| error.during("Ptx::build"))
    }

    fn compile(&self) -> Result<PathBuf> {
        let out_dir = self.out_dir.clone().or_else(|| env::var_os("OUT_DIR").map(PathBuf::from));
        let out_dir = out_dir
            .ok_or_else(|| Error::invalid("OUT_DIR is not set; use a build script, or call out_dir"))?;
        let text = read(&self.source)?;
        self.watch(&self.source, &mut Vec::new());
        for compiler in Compiler::ALL {
            println!("cargo::rerun-if-env-changed={}", compiler.variable());
        }

        let header = out_dir.join("symgpu-include");
        for (name, text) in symgpu_kernels::headers() {
            write(&header.join(name), text.as_bytes())?;
        }
        let includes = self.includes.iter().chain([&header]).map(|folder| format!("-I{}", folder.display()));
        let options: Vec<_> =
            ["-std=c++17".into()].into_iter().chain(includes).chain(self.options.clone()).collect();
        let output = out_dir.join(self.source.with_extension("ptx").file_name().unwrap_or_default());
        let job = compiler::Job {
            source: &self.source,
            text: &text,
            target: self.target,
            options: &options,
            output: &output,
        };

        let mut absent = String::new();
        for compiler in self.compiler.as_ref().map_or(Compiler::ALL, std::slice::from_ref) {
            match compiler.run(&job) {
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    absent += &format!("\n- {}", error.cause())
                }
                outcome => return outcome.map(|()| output.clone()),
            }
        }
        Err(Error::new(
            ErrorKind::Unavailable,
            format!("there is no compiler for CUDA source; install one:{absent}"),
        ))
    }

    /// Tells Cargo of a file, and of all that it includes in quotes.
    fn watch(&self, file: &Path, seen: &mut Vec<PathBuf>) {
        let (Ok(real), Ok(text)) = (file.canonicalize(), read(file)) else { return };
        if seen.contains(&real) {
            return;
        }
        seen.push(real);
        println!("cargo::rerun-if-changed={}", file.display());
        let includes = text.lines().filter_map(|line| {
            line.trim_start_matches('\u{feff}').trim().strip_prefix('#')?.trim().strip_prefix("include")
        });
        for name in includes.filter_map(|rest| rest.split('"').nth(1)) {
            for folder in file.parent().into_iter().chain(self.includes.iter().map(PathBuf::as_path)) {
                self.watch(&folder.join(name), seen);
            }
        }
    }
}

/// Comments in an older encoding are harmless, as they are to the compilers.
fn read(path: &Path) -> Result<String> {
    match &fs::read(path).map_err(failed("read", path))?[..] {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            Err(Error::invalid(format!("{} is in UTF-16; save it as UTF-8", path.display())))
        }
        bytes => Ok(String::from_utf8_lossy(bytes).into_owned()),
    }
}

fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(path, bytes))
        .map_err(failed("write", path))
}

fn failed(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::new(ErrorKind::System, format!("cannot {verb} {}: {error}", path.display()))
}
