//! Checks that say what differs.

use std::fmt::Debug;
use std::panic::Location;

use symgpu_hal::{Error, ErrorKind, Pod, Result};

use super::{Stop, Verdict};

pub(crate) trait ExpectError {
    /// The call must have failed with this kind of error, which names its operation.
    fn fails_with(self, kind: ErrorKind) -> Verdict<Error>;
}

impl<T> ExpectError for Result<T> {
    #[track_caller]
    fn fails_with(self, kind: ErrorKind) -> Verdict<Error> {
        let got = match self {
            Err(error) if error.kind() == kind && !error.operation().is_empty() => return Ok(error),
            Err(error) if error.kind() == kind => format!("one that names no operation: {error}"),
            Err(error) if error.kind() == ErrorKind::Unsupported => return Err(error.into()),
            Err(error) => format!("{error:?}"),
            Ok(_) => "success".into(),
        };
        Err(Stop::Fail(format!("{}: expected an error of kind {kind:?}, and got {got}", Location::caller())))
    }
}

pub(crate) trait Mentions {
    /// The error's message must contain all of these.
    fn mentions(self, words: &[&str]) -> Verdict;
}

impl Mentions for Error {
    #[track_caller]
    fn mentions(self, words: &[&str]) -> Verdict {
        let message = self.to_string();
        match words.iter().find(|word| !message.contains(**word)) {
            None => Ok(()),
            Some(word) => {
                Err(Stop::Fail(format!("{}: {word:?} is missing from: {message}", Location::caller())))
            }
        }
    }
}

/// The two must be equal, bit for bit.
#[track_caller]
pub(crate) fn expect_same<T: Pod + Debug>(got: &[T], expected: &[T]) -> Verdict {
    if bytemuck::cast_slice::<T, u8>(got) == bytemuck::cast_slice::<T, u8>(expected) {
        return Ok(());
    }
    let differs = |&index: &usize| bytemuck::bytes_of(&got[index]) != bytemuck::bytes_of(&expected[index]);
    let mut wrong = (0..got.len().min(expected.len())).filter(differs);
    let difference = match wrong.next() {
        None => format!("got {} elements, expected {}", got.len(), expected.len()),
        Some(first) => format!(
            "{} of {} elements are wrong; element {first} is {:?}, expected {:?}",
            1 + wrong.count(),
            got.len(),
            got[first],
            expected[first]
        ),
    };
    Err(Stop::Fail(format!("{}: {difference}", Location::caller())))
}
