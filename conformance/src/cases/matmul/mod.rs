//! The cases of `docs/contract/matmul.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![]
}
