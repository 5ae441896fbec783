//! The load on the busiest link, from the mock's counts.

use symgpu::mock::MockBackend;
use symgpu::{Result, Team};

/// The bytes that each device has sent and received so far, in turn. `None` on hardware.
///
/// Collective: no rank may have work queued.
pub(super) fn counts(team: &Team) -> Result<Option<Vec<u64>>> {
    let Some(mock) = MockBackend::of(team.platform()) else { return Ok(None) };
    team.host_barrier()?;
    // Threads share one mock. Each process has its own, which counts only that process's work.
    let reports = team.rank() == 0 || !team.is_one_process();
    let own = mock.traffic().into_iter().flat_map(|device| [device.sent, device.received]);
    let total = |count| Ok(team.all_gather(if reports { count } else { 0 })?.into_iter().sum::<u64>());
    own.map(total).collect::<Result<_>>().map(Some)
}

/// The most bytes that any device moved in one direction between two [`counts`].
pub(super) fn busiest(before: &[u64], after: &[u64]) -> u64 {
    before.iter().zip(after).map(|(before, after)| after - before).max().unwrap_or(0)
}
