//! The cases of `docs/contract/collective.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![]
}
