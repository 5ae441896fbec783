//! The cases of `docs/contract/multicast.md`.

mod operations;
mod set_up;

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    set_up::cases().into_iter().chain(operations::cases()).collect()
}
