//! A prefill process moves blocks of its KV cache into the smaller pool of a decode process, which crashes and is
//! started again. The prefill pool outlives both teams.
//!
//! The first process is prefill, and starts this program again for decode.

use std::process::Command;

use symgpu::prelude::*;
use symgpu::{
    Buffer, Compare, CopyRange, Device, Error, ErrorKind, Result, SignalOp, Team, TeamId, TeamOptions, f16,
};

const PREFILL: usize = 0;
const DECODE: usize = 1;

/// The elements of a block, and the blocks of each pool.
const BLOCK: usize = 2048;
const PREFILL_BLOCKS: usize = 64;
const DECODE_BLOCKS: usize = 16;

/// The prefill blocks that hold each request, and the blocks that decode has free for it.
const REQUESTS: [([usize; 3], [usize; 3]); 3] =
    [([60, 2, 33], [0, 15, 4]), ([7, 8, 9], [3, 1, 2]), ([63, 0, 21], [9, 8, 0])];

fn element(block: usize, at: usize) -> f16 {
    f16::from_f32(((31 * block + at) % 2048) as f32)
}

fn main() -> Result<()> {
    let platform = symgpu::platform_or_mock(|why| eprintln!("{}\nUsing the mock.", why.cause()))?;
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [id, first] => {
            let device = platform.device(DECODE % platform.device_count())?;
            decode(&device, &id.parse()?, first.parse().map_err(Error::other)?)
        }
        _ => prefill(&platform.device(PREFILL)?),
    }
}

fn join(device: &Device, id: &TeamId, rank: usize) -> Result<Team> {
    TeamOptions::new().devices([device.ordinal()]).join(device.platform(), id, rank, 2)
}

fn prefill(device: &Device) -> Result<()> {
    let cache = Vec::from_iter((0..PREFILL_BLOCKS * BLOCK).map(|at| element(at / BLOCK, at % BLOCK)));
    let stream = device.stream()?;
    let (mut pool, id) = (stream.upload(&cache)?, TeamId::new()?);
    stream.synchronize()?;
    let (mut served, mut starts) = (0, 0);
    while served < REQUESTS.len() {
        let mut decoder =
            Command::new(std::env::current_exe()?).args([id.to_string(), served.to_string()]).spawn()?;
        starts += 1;
        match serve(&join(device, &id, PREFILL)?, &mut pool, &mut served) {
            Err(error) if error.kind() == ErrorKind::PeerLost && starts == 1 => {
                println!("decode crashed after {served} request")
            }
            other => other?,
        }
        assert_eq!(decoder.wait()?.success(), starts == 2, "only the first decode process should fail");
    }
    println!(
        "{served} requests reached {starts} decode processes on {}; every block is right",
        device.info().name
    );
    Ok(())
}

/// Sends the requests that are left, and counts each one that decode confirms.
fn serve(team: &Team, pool: &mut Buffer<f16>, served: &mut usize) -> Result<()> {
    let stream = team.device().stream()?;
    let (pools, arrived) = (team.register(&stream, pool)?, team.zeros::<u64>(1)?);
    for (sources, _) in &REQUESTS[*served..] {
        let targets = team.all_gather([0usize; 3])?[DECODE];
        let blocks =
            sources.iter().zip(targets).map(|(from, to)| CopyRange::new(to * BLOCK, from * BLOCK, BLOCK));
        team.put_ranges(&stream, &pools, pool, &Vec::from_iter(blocks), DECODE)?;
        team.signal(&stream, arrived.signal(0)?, SignalOp::Add(1), DECODE)?;
        team.host_barrier()?;
        *served += 1;
    }
    stream.synchronize()
}

fn decode(device: &Device, id: &TeamId, first: usize) -> Result<()> {
    let (team, stream) = (join(device, id, DECODE)?, device.stream()?);
    let mut pool = stream.zeros::<f16>(DECODE_BLOCKS * BLOCK)?;
    let (_pools, arrived) = (team.register(&stream, &mut pool)?, team.zeros::<u64>(1)?);
    for (count, (sources, targets)) in (1..).zip(&REQUESTS[first..]) {
        team.all_gather(*targets)?;
        team.wait_signal(&stream, arrived.signal(0)?, Compare::AtLeast, count)?;
        for (&from, to) in sources.iter().zip(targets) {
            let block = stream.download(&pool.slice(to * BLOCK..(to + 1) * BLOCK)?)?;
            assert!(block.into_iter().eq((0..BLOCK).map(|at| element(from, at))), "block {to} is wrong");
        }
        team.host_barrier()?;
        if first == 0 {
            // It never drops its team, which is how a crash looks to the other rank.
            std::process::exit(1);
        }
    }
    Ok(())
}
