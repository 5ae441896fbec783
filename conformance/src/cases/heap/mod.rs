//! The cases of `docs/contract/heap.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![]
}
