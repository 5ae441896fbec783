//! The processor time of one schedule of an all-reduce, set-up and tear-down included.
//!
//! `cargo bench -p symgpu-mock --bench schedule`, with `--profile dev` for a test's figures.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use symgpu_hal::Result;
use symgpu_kernels::{Communicator, Reduce};
use symgpu_mock::{Checks, Mock};
use symgpu_team::Team;

const SCHEDULES: u32 = 20;

fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

fn all_reduce(team: Team, len: usize) -> Result<()> {
    // Small integers sum exactly in any order.
    let input = |rank| {
        let mut rng = fastrand::Rng::with_seed(rank as u64);
        (0..len).map(move |_| f32::from(rng.u8(..)))
    };
    let stream = team.device().stream()?;
    let mut values = stream.upload(&input(team.rank()).collect::<Vec<_>>())?;
    Communicator::new(&team)?.all_reduce_in_place(&stream, &mut values, Reduce::Sum)?;
    let mut sums = stream.download(&values)?;
    (0..team.size()).for_each(|rank| sums.iter_mut().zip(input(rank)).for_each(|(sum, term)| *sum -= term));
    assert!(sums.iter().all(|rest| *rest == 0.0));
    Ok(())
}

fn main() -> Result<()> {
    println!("ranks   bytes  checks  first (ms)  each (ms)");
    for (ranks, bytes, name, checks) in [
        (4, 4 << 10, "all", Checks::all()),
        (4, 4 << 10, "none", Checks::none()),
        (4, 40 << 10, "all", Checks::all()),
        (8, 4 << 10, "all", Checks::all()),
    ] {
        let time = |schedules: u32| -> Result<f64> {
            let (mock, start) = (Mock::new().ranks(ranks).checks(checks), processor_time());
            mock.explore(schedules.into(), move |team| all_reduce(team, bytes / 4))?;
            Ok(((processor_time() - start) / schedules).as_secs_f64() * 1e3)
        };
        println!("{ranks:5} {bytes:7} {name:>7} {:11.1} {:10.1}", time(1)?, time(SCHEDULES)?);
    }
    Ok(())
}
