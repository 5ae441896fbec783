//! The cases of `docs/contract/topology.md`.

mod links;

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    links::cases()
}
