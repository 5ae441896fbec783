//! A transformer's MLP, split over four ranks: two multiplies and an all-reduce, replayed from a graph.
//!
//! `mlp [WEIGHTS [REFERENCE]]`. WEIGHTS is a safetensors file with a GPT-2 layer; without it, a small one is
//! generated. REFERENCE holds an input and PyTorch's output for it, as `mlp/reference.py` writes them.

mod common;
#[path = "mlp/files.rs"]
mod files;
#[path = "mlp/timing.rs"]
mod timing;

use symgpu::{
    Activation, Buffer, Communicator, Matmul, Matrix, MatrixMut, Reduce, Result, Stream, SymmetricBuffer,
    Team,
};

use crate::files::Layer;

const RANKS: usize = 4;

/// One rank's columns of the first weight, and the same rows of the second.
struct Shard {
    up: [Buffer<f32>; 2],
    down: [Buffer<f32>; 2],
    input: Buffer<f32>,
    hidden: Buffer<f32>,
    output: SymmetricBuffer<f32>,
}

impl Shard {
    fn new(team: &Team, stream: &Stream, layer: &Layer) -> Result<Self> {
        let (width, hidden) = (layer.down_bias.len(), layer.up_bias.len());
        let [start, end] = [team.rank(), team.rank() + 1].map(|rank| hidden * rank / team.size());
        let up: Vec<f32> = layer.up.chunks(hidden).flat_map(|row| &row[start..end]).copied().collect();
        // The sum must hold the second bias once.
        let bias = if team.rank() == 0 { stream.upload(&layer.down_bias)? } else { stream.zeros(width)? };
        Ok(Self {
            up: [stream.upload(&up)?, stream.upload(&layer.up_bias[start..end])?],
            down: [stream.upload(&layer.down[start * width..end * width])?, bias],
            input: stream.zeros(width)?,
            hidden: stream.alloc(end - start)?,
            output: team.alloc(width)?,
        })
    }

    fn multiply(&mut self, stream: &Stream) -> Result<()> {
        let (width, share) = (self.input.len(), self.hidden.len());
        let up = Matmul::new(Matrix::new(&self.input, 1, width), Matrix::new(&self.up[0], width, share));
        stream.matmul(
            MatrixMut::new(&mut self.hidden, 1, share),
            up.bias(&self.up[1]).activation(Activation::Gelu),
        )?;
        let down = Matmul::new(Matrix::new(&self.hidden, 1, share), Matrix::new(&self.down[0], share, width));
        stream.matmul(MatrixMut::new(&mut self.output, 1, width), down.bias(&self.down[1]))
    }

    fn sum(&mut self, stream: &Stream, comm: &Communicator) -> Result<()> {
        comm.all_reduce_in_place(stream, &mut self.output, Reduce::Sum)
    }
}

/// The layer's output for each row of `inputs`.
fn forward(team: &Team, layer: &Layer, inputs: &[f32], is_timed: bool) -> Result<Vec<f32>> {
    let (comm, stream) = (Communicator::new(team)?, team.device().stream()?);
    let mut shard = Shard::new(team, &stream, layer)?;
    // Building a plan loads code, which cannot happen while a rank on the same GPU waits in the all-reduce.
    shard.multiply(&stream)?;
    team.host_barrier()?;
    let step = stream.capture(|stream| shard.multiply(stream).and_then(|()| shard.sum(stream, &comm)))?;

    let mut outputs = Vec::new();
    for input in inputs.chunks(shard.input.len()) {
        stream.write(&mut shard.input, input)?;
        stream.replay(&step)?;
        outputs.extend(stream.download(&shard.output)?);
    }
    if is_timed {
        timing::report(&stream, &comm, &mut shard)?;
    }
    Ok(outputs)
}

fn expect_close(got: &[f32], expected: &[f32], source: &str) {
    let largest = expected.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
    let errors = got.iter().zip(expected).map(|(got, expected)| (got - expected).abs() / largest);
    let error = errors.max_by(f32::total_cmp).unwrap_or(f32::NAN);
    assert!(got.len() == expected.len() && error < 1e-4, "the result is off from {source} by {error:e}");
    println!("{RANKS} ranks agree with {source} within {error:.1e} of the largest output");
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let platform = common::platform()?;
    let paths: Vec<_> = std::env::args_os().skip(1).collect();
    let layer = Layer::parse(&paths.first().map_or_else(files::generate, files::read)?)?;
    let width = layer.down_bias.len();
    let reference = paths.get(1).map(|path| files::reference(&files::read(path)?, width)).transpose()?;
    let inputs = reference.as_ref().map_or_else(|| files::noise(3 * width, 0), |[inputs, _]| inputs.clone());

    let alone = Team::threads(&platform, 1, |team| forward(&team, &layer, &inputs, false))?;
    let is_timed = platform.name() != "mock";
    let sharded = Team::threads(&platform, RANKS, |team| forward(&team, &layer, &inputs, is_timed))?;
    assert!(sharded.iter().all(|outputs| *outputs == sharded[0]), "the ranks differ");
    expect_close(&sharded[0], &alone[0], "one rank");
    if let Some([_, outputs]) = reference {
        expect_close(&sharded[0], &outputs, "PyTorch");
    }
    Ok(())
}
