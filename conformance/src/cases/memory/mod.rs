//! The cases of `docs/contract/memory.md`.

mod allocating;
mod large;
mod lifetimes;
mod moving;

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    [allocating::cases(), moving::cases(), lifetimes::cases(), large::cases()].concat()
}
