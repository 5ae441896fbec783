//! The cases of `docs/contract/allocator.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![]
}
