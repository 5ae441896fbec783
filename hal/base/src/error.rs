//! The one error type.

use std::borrow::Cow;
use std::time::Duration;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// The result of a symgpu call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for code that reacts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A driver, library or device is missing or too old.
    Unavailable,
    /// The backend or the device lacks this capability.
    Unsupported,
    /// An argument is wrong. Nothing was queued or changed.
    InvalidArgument,
    /// The call is not allowed at this point, such as a wait during a capture.
    InvalidState,
    /// Device or pinned memory ran out.
    OutOfMemory,
    /// Something other than memory does not fit: resident blocks, hardware queues, ranks.
    LimitExceeded,
    /// The call had to allocate or build a plan inside a `NoGrowth` scope.
    GrowthForbidden,
    /// Queued work or a graph still uses the resource.
    Busy,
    /// Source did not compile, or a module did not load.
    InvalidKernel,
    /// Ranks disagree on a collective call or on its arguments.
    Mismatch,
    /// The peer is on another machine, out of reach of one-sided operations.
    RemotePeer,
    /// A wait passed its deadline.
    Timeout,
    /// A rank aborted the team.
    Aborted,
    /// A rank died or left.
    PeerLost,
    /// A kernel faulted or the device went away. The device stays unusable in this process.
    DeviceLost,
    /// A checking backend found a bug in the program: a race, a deadlock or a memory error.
    CheckFailed,
    /// The operating system refused a call.
    System,
    /// Any other failure of a driver or a vendor's library.
    Driver,
    /// A failure of the program's own, from [`Error::other`].
    Other,
}

/// A failed call: the operation, the cause and, where there is one, the vendor's code.
///
/// ```
/// # use symgpu_base::error::{Error, ErrorKind};
/// let error = "x".parse::<u32>().map_err(Error::other).unwrap_err().during("read the settings");
/// assert_eq!((error.kind(), error.operation()), (ErrorKind::Other, "read the settings"));
/// ```
#[derive(Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error(transparent)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    operation: Cow<'static, str>,
    cause: String,
    vendor_code: Option<i32>,
    rank: Option<usize>,
}

impl Error {
    /// An error whose `cause` says what happened and what to do about it.
    #[cold]
    pub fn new(kind: ErrorKind, cause: impl Into<String>) -> Self {
        let cause = cause.into();
        Self(Box::new(Details { kind, operation: "".into(), cause, vendor_code: None, rank: None }))
    }

    /// An [`ErrorKind::InvalidArgument`].
    pub fn invalid(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, cause)
    }

    /// An [`ErrorKind::Unsupported`].
    pub fn unsupported(reason: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, reason)
    }

    /// An error of the program's own, for closures that must return symgpu's: `.map_err(Error::other)?`.
    pub fn other(error: impl fmt::Display) -> Self {
        // The alternate form of anyhow's and eyre's errors has their causes too.
        Self::new(ErrorKind::Other, format!("{error:#}"))
    }

    /// An [`ErrorKind::Timeout`]. `what` follows the words "waiting for".
    pub fn timed_out(what: impl fmt::Display, timeout: Duration) -> Self {
        let remedy = "look for a wait that nothing ends, or allow longer";
        Self::new(ErrorKind::Timeout, format!("timed out after {timeout:?} waiting for {what}; {remedy}"))
    }

    /// Names the operation. The outermost name wins, as that is the call that the user made.
    #[must_use]
    pub fn during(mut self, operation: impl Into<Cow<'static, str>>) -> Self {
        self.0.operation = operation.into();
        self
    }

    /// Attaches the status that a vendor's library returned.
    #[must_use]
    pub fn with_vendor_code(mut self, code: i32) -> Self {
        self.0.vendor_code = Some(code);
        self
    }

    /// Carries over the vendor's code of the error that this one rewords.
    #[must_use]
    pub fn with_code_of(mut self, original: &Self) -> Self {
        self.0.vendor_code = original.0.vendor_code;
        self
    }

    /// Attaches the rank at fault. The cause should name it too.
    #[must_use]
    pub fn with_rank(mut self, rank: usize) -> Self {
        self.0.rank = Some(rank);
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The call that failed, such as `Stream::copy`.
    pub fn operation(&self) -> &str {
        &self.0.operation
    }

    /// Why it failed, in words.
    pub fn cause(&self) -> &str {
        &self.0.cause
    }

    /// The status that a vendor's library returned.
    pub fn vendor_code(&self) -> Option<i32> {
        self.0.vendor_code
    }

    /// The rank at fault, where one is known.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(ErrorKind::System, error.to_string())
    }
}

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.operation.is_empty() {
            write!(f, "{}: ", self.operation)?;
        }
        f.write_str(&self.cause)?;
        self.vendor_code.map_or(Ok(()), |code| write!(f, " (code {code})"))
    }
}

// `main` and tests print a returned error with `Debug`, and reports span several lines.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{:?}] {self}", self.0.kind)
    }
}

/// For a release, which has no caller to return its error to.
pub fn log_failure(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!(%error, "a resource could not be released");
    }
}
