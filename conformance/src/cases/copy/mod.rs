//! The cases of `docs/contract/copy.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![]
}
