//! The cases of `docs/contract/allocator.md`.

mod caching;
mod exhaustion;
mod growth;

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    [caching::cases(), exhaustion::cases(), growth::cases()].concat()
}
