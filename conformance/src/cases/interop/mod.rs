//! The cases of `docs/contract/interop.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![]
}
