//! A process's place among those of its job on this machine, which chooses its default device.

use std::collections::HashSet;

/// Innermost launcher first: `symgpu run`, torchrun, Open MPI, MPICH, MVAPICH, HPE's PALS and Slurm.
const VARIABLES: [&str; 7] = [
    "SYMGPU_RANK",
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
];

pub(crate) fn from_environment() -> Option<usize> {
    VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.trim().parse().ok())
}

/// Whether the local ranks of a machine's ranks tell them apart. Threads share one, and so do the children of a launched process.
pub(crate) fn are_distinct(mut local_ranks: impl Iterator<Item = Option<usize>>) -> bool {
    let mut seen = HashSet::new();
    local_ranks.all(|local_rank| local_rank.is_some_and(|local_rank| seen.insert(local_rank)))
}
