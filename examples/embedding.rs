//! An embedding table sharded over ranks. Kernels (`embedding.cu`) get rows from their owners and add gradients to
//! them with remote atomics. The workspace is reallocated as batches grow, and keeps every row looked up so far.

mod common;

use symgpu::prelude::*;
use symgpu::{Launch, Result, Team};

const RANKS: usize = 4;
const ROWS: usize = 48;
const WIDTH: usize = 40;
const BATCHES: [usize; 3] = [3, 10, 30];
/// With a power of two and small whole weights, every sum is exact in any order.
const RATE: f32 = 0.125;

fn main() -> Result<()> {
    let platform = common::platform()?;
    Team::threads(&platform, RANKS, train)?;
    println!(
        "{} steps on a table sharded over {RANKS} ranks match the host, on {}",
        BATCHES.len(),
        platform.name()
    );
    Ok(())
}

/// Rows repeat within a batch and between ranks, so the atomics collide.
fn batch(rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| ((index * index + 7 * rank + len) % ROWS) as u32).collect()
}

fn shard(table: &[Vec<f32>], rank: usize) -> Vec<f32> {
    table.iter().skip(rank).step_by(RANKS).flatten().copied().collect()
}

fn train(team: Team) -> Result<()> {
    let module =
        symgpu::load_code(team.device(), include_str!("embedding.ptx"), include_str!("embedding.cu"))?;
    let (look_up, descend) = (module.kernel("look_up")?, module.kernel("descend")?);
    let stream = team.device().stream()?;

    let mut reference: Vec<Vec<f32>> =
        (0..ROWS).map(|row| (row..row + WIDTH).map(|n| (n % 9) as f32).collect()).collect();
    let mut table = team.alloc::<f32>(ROWS / RANKS * WIDTH)?;
    stream.write(&mut table, &shard(&reference, team.rank()))?;
    let (mut workspace, mut looked_up) = (team.alloc::<f32>(0)?, Vec::new());

    for len in BATCHES {
        let used = workspace.len();
        team.realloc(&stream, &mut workspace, used + len * WIDTH)?;
        let (indices, rows) = (stream.upload(&batch(team.rank(), len))?, workspace.slice_mut(used..)?);
        let (launch, width) = (Launch::new(len as u32, 32), WIDTH as u32);

        // No rank may read a row while another still adds to it, or the other way round.
        team.barrier(&stream)?;
        // SAFETY: these are the kernel's parameters, the indices are below `ROWS`, and `rows` has one for each.
        unsafe { stream.launch(&look_up, launch, &[&team, &table.symmetric(), &indices, &rows, &width]) }?;
        team.barrier(&stream)?;
        // SAFETY: as above.
        unsafe {
            stream.launch(&descend, launch, &[&team, &table.symmetric(), &indices, &rows, &width, &RATE])
        }?;

        let before = reference.clone();
        looked_up.extend(batch(team.rank(), len).into_iter().flat_map(|row| before[row as usize].clone()));
        for row in (0..RANKS).flat_map(|rank| batch(rank, len)).map(|row| row as usize) {
            reference[row]
                .iter_mut()
                .zip(&before[row])
                .for_each(|(weight, old)| *weight -= RATE * (old - 1.0));
        }
    }

    team.barrier(&stream)?;
    assert_eq!(stream.download(&workspace)?, looked_up);
    assert_eq!(stream.download(&table)?, shard(&reference, team.rank()));
    Ok(())
}
