//! Four ranks average cudarc slices, each on its own cudarc stream.

use cudarc::driver::{CudaContext, DriverError};
use gradient_sync::GradientSync;
use symgpu::cuda::Cuda;
use symgpu::prelude::*;
use symgpu::{Error, ErrorKind, Platform, Result, Team};

const RANKS: usize = 4;
const LEN: usize = 1_000_003;

fn failed(error: DriverError) -> Error {
    Error::new(ErrorKind::Driver, error.to_string())
}

fn counting(start: f32) -> Vec<f32> {
    (0..LEN).map(|index| start + index as f32).collect()
}

fn rank(team: Team) -> Result<()> {
    // cudarc waits for the whole device as it makes its first stream, so that comes before any collective.
    let theirs =
        CudaContext::new(team.device().ordinal()).and_then(|context| context.new_stream()).map_err(failed)?;
    let mut gradients = theirs.clone_htod(&counting(team.rank() as f32)).map_err(failed)?;
    let (sync, stream) = (GradientSync::new(&team, 1 << 18)?, team.device().adopt_stream(&theirs)?);

    sync.average_slice(&stream, &mut gradients)?;

    // Only symgpu's wait has a deadline, and reports a rank that failed.
    stream.synchronize()?;
    assert!(theirs.clone_dtoh(&gradients).map_err(failed)? == counting(1.5), "rank {} is wrong", team.rank());
    team.host_barrier()
}

fn main() -> Result<()> {
    Team::threads(&Platform::new(Cuda::load()?), RANKS, rank)?;
    println!("{RANKS} ranks averaged {LEN} gradients in cudarc slices; every element is right");
    Ok(())
}
