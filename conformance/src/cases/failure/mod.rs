//! The cases of `docs/contract/failure.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![]
}
