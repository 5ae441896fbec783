//! The cases of `docs/contract/device.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![]
}
