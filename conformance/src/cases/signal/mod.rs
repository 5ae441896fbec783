//! The cases of `docs/contract/signal.md`.

mod in_kernels;
mod transfers;
pub(super) mod waits;

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    [transfers::cases(), waits::cases(), in_kernels::cases()].concat()
}

/// The ranks after and before this one, in a ring.
fn neighbours(team: &Team) -> (usize, usize) {
    ((team.rank() + 1) % team.size(), (team.rank() + team.size() - 1) % team.size())
}
