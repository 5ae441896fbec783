//! The cases of `docs/contract/kernel.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![]
}
