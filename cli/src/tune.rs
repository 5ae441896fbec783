//! `symgpu tune`.

use std::process::ExitCode;

use symgpu::{Backend, Team};
use symgpu_benches::{Size, Tuned};

use crate::failure::{Failure, Outcome};
use crate::target::Target;
use crate::team::{self, placement, print};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub target: Target,
    /// The largest size. Larger calls keep the built-in choices [default: 128M, or 4K on the mock]
    #[arg(short = 'e', long, value_name = "MAX")]
    maxbytes: Option<Size>,
}

pub fn run(args: &Args) -> Outcome {
    let (backend, platform) = args.target.open()?;
    let largest = args.maxbytes.unwrap_or(Size(if backend == Backend::Mock { 4 << 10 } else { 128 << 20 }));
    if largest < Size(1 << 10) {
        return Err(Failure::Usage(format!("tuning starts at 1K, so the largest size cannot be {largest}")));
    }
    team::on_ranks(&args.target, backend, &platform, |team| tune(team, largest), |()| Ok(ExitCode::SUCCESS))
}

fn tune(team: &Team, largest: Size) -> symgpu::Result<()> {
    print(team, &format!("# {}: {}", team.device().info().name, placement(team)));
    print(
        team,
        &format!(
            "# {:<14} {:<9} {:>10} {:>14} {:>10}  choice",
            "collective", "buffers", "size (B)", "built-in (us)", "best (us)"
        ),
    );
    let mut improved = 0;
    symgpu_benches::tune(
        team,
        largest.0,
        |Tuned { collective, kind, bytes, choice, time_us, built_in_us, .. }| {
            improved += usize::from(time_us < built_in_us);
            let (collective, kind) = (collective.to_string(), kind.to_string());
            print(
                team,
                &format!(
                    "  {collective:<14} {kind:<9} {bytes:>10} {built_in_us:>14.2} {time_us:>10.2}  {choice}"
                ),
            );
        },
    )?;
    print(team, &format!("# Saved in the cache, with {improved} choices that beat the built-in ones."));
    Ok(())
}
