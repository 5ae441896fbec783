//! The cases of `docs/contract/signal.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![]
}
