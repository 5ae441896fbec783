//! Each seed draws a team and a schedule, and runs every collective in a drawn order and form.
//!
//! `SYMGPU_CLEAN_SEEDS` sets how many seeds run, and `SYMGPU_SEED` runs one.

use fastrand::Rng;
use symgpu_kernels::{Algorithm, Collective, CommunicatorOptions, DataType};
use symgpu_mock::Mock;
use symgpu_team::TeamOptions;

use super::{Memory, Program, Step};
use crate::setting;

fn draw(seed: u64) -> (Mock, Program) {
    let mut random = Rng::with_seed(seed);
    let ranks = [2, 2, 3, 3, 4, 4, 5, 8][random.usize(..8)];
    let mock = Mock::new().ranks(ranks).devices(if random.bool() { ranks } else { 1 }).seed(seed);
    let types = [DataType::F32, DataType::F16, DataType::BF16, DataType::U8, DataType::U64];
    let step = |&collective| Step {
        collective,
        algorithm: Algorithm::ALL[random.usize(..Algorithm::ALL.len())],
        data_type: types[random.usize(..types.len())],
        memory: [Memory::Ordinary, Memory::Symmetric, Memory::Multicast][random.usize(..3)],
        in_place: random.bool(),
        // Mostly short, and now and then long enough for several blocks and tiles.
        len: random.usize(1..=[16, 16, 300, 300, 300, 1200, 1200, 12_000 / ranks][seed as usize % 8])
            << random.u8(..3),
    };
    let mut steps: Vec<Step> = Collective::ALL.iter().map(step).collect();
    let (algorithm, data_type) = (Algorithm::Multicast, types[random.usize(..3)]);
    steps.push(Step {
        algorithm,
        data_type,
        memory: Memory::Multicast,
        len: steps[0].len.next_multiple_of(8),
        ..steps[0]
    });
    random.shuffle(&mut steps);
    let first_epoch = [0, 0, (1 << 30) - 4, u32::MAX - 4][random.usize(..4)];
    let options = CommunicatorOptions::new().scratch_bytes(64 << 10).first_epoch(first_epoch).dma(true);
    let team = TeamOptions::new().stream_waits(random.u8(..5) == 0);
    (mock.team_options(team.clone()), Program { team, options, steps })
}

#[test]
fn the_collectives_are_clean() {
    let seeds =
        setting("SYMGPU_SEED").map_or(0..setting("SYMGPU_CLEAN_SEEDS").unwrap_or(8), |seed| seed..seed + 1);
    for seed in seeds {
        let (mock, program) = draw(seed);
        let described = format!("{mock:?}, {program:?}");
        if let Err(error) = mock.explore(1, move |team| program.run(&team)) {
            panic!("{error}\n{described}");
        }
    }
}
