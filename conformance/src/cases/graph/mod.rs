//! The cases of `docs/contract/graph.md`.

mod capturing;
mod replaying;

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    [capturing::cases(), replaying::cases()].concat()
}
