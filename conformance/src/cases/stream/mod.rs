//! The cases of `docs/contract/stream.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![]
}
