//! How the program ends when it cannot do what was asked.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// What a command returns: its exit status, or why it stopped early.
pub type Outcome = Result<ExitCode, Failure>;

#[derive(Debug)]
pub enum Failure {
    /// The call was wrong.
    Usage(String),
    /// The work failed.
    Run(String),
    /// Nobody reads the output any more, as under `head`.
    OutputClosed,
}

impl Failure {
    pub fn report(self) -> ExitCode {
        let (message, status) = match self {
            Self::Usage(message) => (message, 2),
            Self::Run(message) => (message, 1),
            Self::OutputClosed => return ExitCode::FAILURE,
        };
        // In one write, so that the lines of several ranks do not mix.
        let _ = io::stderr().write_all(format!("symgpu: {message}\n").as_bytes());
        ExitCode::from(status)
    }
}

impl From<symgpu::Error> for Failure {
    fn from(error: symgpu::Error) -> Self {
        Self::Run(error.to_string())
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::OutputClosed,
            _ => Self::Run(error.to_string()),
        }
    }
}

/// A file for results. A path that cannot be written is refused before the work, and an existing file keeps
/// its contents until there is something to replace them.
pub struct OutputFile(PathBuf);

impl OutputFile {
    pub fn reserve(path: &Path) -> Result<Self, Failure> {
        let existed = path.symlink_metadata().is_ok();
        let probe = File::options().append(true).create(true).open(path);
        probe.map_err(|error| Failure::Usage(format!("cannot write {}: {error}", path.display())))?;
        if !existed {
            std::fs::remove_file(path)?;
        }
        Ok(Self(path.to_owned()))
    }

    pub fn write(&self, contents: &str) -> Result<(), Failure> {
        std::fs::write(&self.0, contents)
            .map_err(|error| Failure::Run(format!("cannot write {}: {error}", self.0.display())))
    }

    pub fn write_json(&self, value: &impl serde::Serialize) -> Result<(), Failure> {
        self.write(&(serde_json::to_string_pretty(value).map_err(io::Error::from)? + "\n"))
    }
}
