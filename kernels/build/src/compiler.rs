//! The three ways to get from source to PTX.

use std::env;
use std::path::Path;
use std::process::Command;

use symgpu_driver::{self as driver, CompilerSymbols, Library};
use symgpu_hal::{Error, ErrorKind, Result, Source};

/// A compiler of CUDA source, in the order in which they are looked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compiler {
    /// The toolkit's `nvcc`, on the path or in `SYMGPU_NVCC`.
    Nvcc,
    /// The NVRTC library, on the loader's path or in `SYMGPU_NVRTC_LIBRARY`. It has no standard headers, and the
    /// toolkit's only through [`Ptx::include`](crate::Ptx::include). It refuses an included file with a byte-order mark.
    Nvrtc,
    /// `clang` 14 or newer, on the path or in `SYMGPU_CLANG`. It is run without the toolkit, so the source has
    /// symgpu's header and the thread indices, but none of CUDA's functions except `__syncthreads`.
    Clang,
}

pub(crate) struct Job<'a> {
    pub source: &'a Path,
    pub text: &'a str,
    pub target: u32,
    pub options: &'a [String],
    pub output: &'a Path,
}

impl Compiler {
    pub(crate) const ALL: &[Self] = &[Self::Nvcc, Self::Nvrtc, Self::Clang];

    pub(crate) fn variable(self) -> &'static str {
        match self {
            Self::Nvcc => "SYMGPU_NVCC",
            Self::Nvrtc => "SYMGPU_NVRTC_LIBRARY",
            Self::Clang => "SYMGPU_CLANG",
        }
    }

    /// An error of kind `Unavailable` means that this compiler is not installed.
    pub(crate) fn run(self, job: &Job<'_>) -> Result<()> {
        let target = job.target;
        match self {
            Self::Nvcc => self.run_program(
                "nvcc",
                &["-ptx", "-lineinfo", "-x", "cu", &format!("-arch=compute_{target}")],
                job,
            ),
            Self::Nvrtc => self.run_library(job),
            Self::Clang => {
                // Without a toolkit, clang would assume a PTX version that has no scoped loads and stores.
                let version = if target < 86 {
                    "+ptx70"
                } else if target < 89 {
                    "+ptx74"
                } else {
                    "+ptx81"
                };
                let architecture = format!("--cuda-gpu-arch=sm_{target}");
                let device_only =
                    ["-x", "cuda", "--cuda-device-only", "-nocudainc", "-nocudalib", "-S", "-O2"];
                let arguments =
                    [&device_only[..], &[&architecture, "-Xclang", "-target-feature", "-Xclang", version]];
                self.run_program("clang", &arguments.concat(), job)
            }
        }
    }

    fn run_program(self, name: &str, arguments: &[&str], job: &Job<'_>) -> Result<()> {
        let program = env::var_os(self.variable()).unwrap_or_else(|| name.into());
        let mut command = Command::new(&program);
        command.args(arguments).args(job.options).arg("-o").arg(job.output).arg(job.source);
        let output = command.output().map_err(|error| {
            let cause =
                format!("cannot run {} ({error}); {} names another", program.display(), self.variable());
            Error::new(ErrorKind::Unavailable, cause)
        })?;
        if output.status.success() {
            return Ok(());
        }
        let log = String::from_utf8_lossy(&output.stderr);
        Err(Error::new(
            ErrorKind::InvalidKernel,
            format!("{name} cannot compile {}:\n{log}", job.source.display()),
        ))
    }

    fn run_library(self, job: &Job<'_>) -> Result<()> {
        // Older PTX loads on more drivers.
        let names = ["libnvrtc.so.12", "libnvrtc.so.13", "libnvrtc.so"];
        // SAFETY: a library of these names, or the one that the user named, is NVRTC.
        let compiler = unsafe {
            let library = Library::find("NVRTC", self.variable(), &names)?;
            driver::Compiler::new(&library, CompilerSymbols::new("nvrtc", "PTX"), "")?
        };
        let source = Source::new(job.source.display().to_string(), job.text);
        let source = job.options.iter().fold(source, Source::option);
        let ptx = compiler
            .compile(&source, &["-lineinfo".into(), format!("--gpu-architecture=compute_{}", job.target)])?;
        crate::write(job.output, ptx.strip_suffix(b"\0").unwrap_or(&ptx))
    }
}
