//! Eight ranks sum a vector over a symmetric heap, on a GPU if there is one and otherwise on the mock.
//!
//! Started alone, its ranks are threads. Under `symgpu run`, torchrun, mpirun or srun, each process is one rank.

mod common;

use symgpu::{Communicator, Job, Reduce, Result, Team};

const RANKS: usize = 8;
const LEN: usize = 4096;

fn main() -> Result<()> {
    let platform = common::platform()?;
    match Job::from_env()? {
        Some(_) => sum(Team::from_env(&platform)?),
        None => Team::threads(&platform, RANKS, sum).map(drop),
    }
}

fn input(rank: usize, index: usize) -> f32 {
    (rank * LEN + index) as f32
}

fn sum(team: Team) -> Result<()> {
    let comm = Communicator::new(&team)?;
    let stream = team.device().stream()?;
    let mut values = team.alloc::<f32>(LEN)?;
    stream.write(&mut values, &Vec::from_iter((0..LEN).map(|index| input(team.rank(), index))))?;

    comm.all_reduce_in_place(&stream, &mut values, Reduce::Sum)?;

    let expected = (0..LEN).map(|index| (0..team.size()).map(|rank| input(rank, index)).sum::<f32>());
    assert!(stream.download(&values)?.into_iter().eq(expected), "rank {} has a wrong sum", team.rank());
    team.host_barrier()?;
    if team.rank() == 0 {
        println!(
            "{} ranks summed {LEN} floats on {}; every element is right",
            team.size(),
            team.device().info().name
        );
    }
    Ok(())
}
