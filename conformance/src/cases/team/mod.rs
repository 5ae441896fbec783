//! The cases of `docs/contract/team.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![]
}
