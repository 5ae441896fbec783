//! The step's time, beside that of its two parts.

use symgpu::{Communicator, Graph, Result, Stream};

use crate::Shard;

const STEPS_IN_A_GRAPH: usize = 50;
const REPLAYS: usize = 4;
const ROUNDS: usize = 15;

pub fn report(stream: &Stream, comm: &Communicator, shard: &mut Shard) -> Result<()> {
    let mut capture = |multiplies: bool, sums: bool| {
        stream.capture(|stream| {
            for _ in 0..STEPS_IN_A_GRAPH {
                multiplies.then(|| shard.multiply(stream)).transpose()?;
                sums.then(|| shard.sum(stream, comm)).transpose()?;
            }
            Ok(())
        })
    };
    let graphs = [capture(true, false)?, capture(false, true)?, capture(true, true)?];
    let mut times = [[0.0; ROUNDS]; 3];
    for round in 0..ROUNDS {
        for (graph, times) in graphs.iter().zip(&mut times) {
            times[round] = slowest_rank(stream, comm, graph)?;
        }
    }
    let [multiplies, sum, step] =
        times.map(|mut times| *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1);
    if comm.rank() == 0 {
        let ratio = step / (multiplies + sum);
        println!(
            "step {step:.1} µs: {ratio:.2} times its multiplies ({multiplies:.1} µs) and all-reduce ({sum:.1} µs)"
        );
    }
    Ok(())
}

/// Microseconds for each step, with all ranks running at once.
fn slowest_rank(stream: &Stream, comm: &Communicator, graph: &Graph) -> Result<f64> {
    comm.barrier(stream)?;
    let start = stream.record_timed()?;
    (0..REPLAYS).try_for_each(|_| stream.replay(graph))?;
    let micros = stream.record_timed()?.elapsed_since(&start)?.as_secs_f64() * 1e6;
    Ok(comm.team().all_gather(micros)?.into_iter().fold(0.0, f64::max) / (REPLAYS * STEPS_IN_A_GRAPH) as f64)
}
