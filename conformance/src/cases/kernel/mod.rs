//! The cases of `docs/contract/kernel.md`.

mod header;
mod launching;
mod loading;
pub(super) mod probes;

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    [launching::cases(), loading::cases(), header::cases()].concat()
}
