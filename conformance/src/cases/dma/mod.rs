//! The cases of `docs/contract/dma.md`.

mod from_host;
mod from_kernels;
mod held;
mod rings;

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    [from_host::cases(), from_kernels::cases(), held::cases(), rings::cases()].concat()
}

/// The ranks after and before this one, round a ring.
fn neighbours(team: &Team) -> (usize, usize) {
    ((team.rank() + 1) % team.size(), (team.rank() + team.size() - 1) % team.size())
}

/// The table, or a skip where the GPU has too few hardware queues for it.
pub(super) fn table(team: &Team, options: DmaOptions) -> Verdict<DmaQueues> {
    match DmaQueues::with_options(team, options) {
        Err(error) if error.kind() == ErrorKind::LimitExceeded => skip(error.cause()),
        other => Ok(other?),
    }
}

/// Makes every rank's queued work visible to all.
fn meet(team: &Team, stream: &Stream) -> Result<()> {
    stream.synchronize()?;
    team.host_barrier()
}
