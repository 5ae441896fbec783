//! The cases of `docs/contract/dma.md`.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![]
}
