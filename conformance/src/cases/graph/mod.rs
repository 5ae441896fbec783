//! The cases of `docs/contract/graph.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![]
}
