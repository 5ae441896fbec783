//! The cases of `docs/contract/allocator.md`.

mod caching;
mod growth;

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    [caching::cases(), growth::cases()].concat()
}
