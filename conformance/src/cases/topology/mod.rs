//! The cases of `docs/contract/topology.md`.

mod links;
mod transports;

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    [links::cases(), transports::cases()].concat()
}
