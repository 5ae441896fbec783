//! The cases of `docs/contract/memory.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![]
}
