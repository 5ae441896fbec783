//! Teams and a network engine for symgpu over MPI. It is empty without the feature `mpi`.
//!
//! The program starts and ends MPI. A team works on a duplicate of its communicator, so its messages never meet the
//! program's.
#![cfg_attr(
    feature = "mpi",
    doc = r#"
```no_run
use symgpu_mpi::mpi::{self, Threading};

fn run(platform: &symgpu_hal::Platform) -> symgpu_hal::Result<()> {
    let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).expect("MPI starts once");
    let team = symgpu_mpi::team(platform, &universe.world())?;
    println!("rank {} of {}, on {} machines", team.rank(), team.size(), team.machines().len());
    Ok(())
}
```"#
)]

#[cfg(feature = "mpi")]
mod library;
#[cfg(feature = "mpi")]
mod transport;

#[cfg(feature = "mpi")]
pub use mpi;
#[cfg(feature = "mpi")]
pub use transport::{team, team_with};
