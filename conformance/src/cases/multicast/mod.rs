//! The cases of `docs/contract/multicast.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![]
}
