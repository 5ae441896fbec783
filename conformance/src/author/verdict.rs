//! How a case ends early.

use std::panic::Location;

use serde::{Deserialize, Serialize};
use symgpu_hal::{Error, ErrorKind};

/// What a case, or a part of one, returns.
pub(crate) type Verdict<T = ()> = Result<T, Stop>;

/// Why a case did not pass.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Stop {
    /// A failure that may only be the effect of another rank's stop.
    Echo(String),
    Skip(String),
    Fail(String),
}

/// Skips the case: `return skip("it needs two devices")`.
pub(crate) fn skip<T>(reason: impl Into<String>) -> Verdict<T> {
    Err(Stop::Skip(reason.into()))
}

impl Stop {
    /// Keeps whichever says most about a case of several ranks, or else the first.
    pub fn merge_into(self, worst: &mut Option<Self>) {
        let weight = |stop: &Self| match stop {
            Self::Echo(_) => 0,
            Self::Skip(_) => 1,
            Self::Fail(_) => 2,
        };
        if worst.as_ref().is_none_or(|worst| weight(&self) > weight(worst)) {
            *worst = Some(self);
        }
    }

    /// Says where a failure happened, such as on which rank.
    pub fn within(self, place: impl std::fmt::Display) -> Self {
        match self {
            Self::Echo(reason) => Self::Echo(format!("{place}: {reason}")),
            Self::Fail(reason) => Self::Fail(format!("{place}: {reason}")),
            skip @ Self::Skip(_) => skip,
        }
    }
}

impl From<Error> for Stop {
    #[track_caller]
    fn from(error: Error) -> Self {
        let reason = format!("{}: {error:?}", Location::caller());
        match error.kind() {
            ErrorKind::Unsupported => Self::Skip(error.cause().to_owned()),
            ErrorKind::Aborted | ErrorKind::PeerLost => Self::Echo(reason),
            _ => Self::Fail(reason),
        }
    }
}
