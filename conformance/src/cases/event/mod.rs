//! The cases of `docs/contract/event.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![]
}
