//! The cases of `docs/contract/program.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![]
}
