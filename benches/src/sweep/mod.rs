//! Timing one operation over a range of sizes, on every rank of a team.

mod collective;
mod data;
mod dma;
mod hand_over;
mod one_sided;
mod op;
mod peer;
mod timer;
mod traffic;
mod tune;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use symgpu::{Algorithm, Communicator, CommunicatorOptions, DataType, Reduce, Result, Team};

pub use self::op::Op;
use self::peer::Peer;
use self::timer::Timer;
pub use self::tune::{Tuned, tune};

/// What to measure. Start from [`Sweep::new`] and set the fields. All ranks use the same.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sweep {
    /// The operation.
    pub op: Op,
    /// The sizes of a rank's larger buffer, in bytes. Each is rounded down to what the operation can take.
    pub sizes: Vec<u64>,
    /// The element type.
    pub data_type: DataType,
    /// The reduction, where the operation has one.
    pub reduce: Reduce,
    /// The calls in one timed round. `None` chooses by size and backend.
    pub iterations: Option<u32>,
    /// The calls before the first round.
    pub warmups: u32,
    /// Whether a round is one replay of a graph.
    pub graph: bool,
    /// Whether one thread replays the graphs of all ranks, where they are threads.
    pub one_thread: bool,
    /// The algorithm of a collective.
    pub algorithm: Algorithm,
    /// Whether a collective gets ordinary buffers instead of symmetric ones.
    pub ordinary: bool,
    /// A library with NCCL's API, whose collective is timed in place of symgpu's. It needs a GPU.
    pub peer: Option<PathBuf>,
}

/// The result for one size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Row {
    /// The operation's name.
    pub op: String,
    /// The size of a rank's larger buffer.
    pub bytes: u64,
    /// The size of the team.
    pub ranks: usize,
    /// The element type's name.
    pub dtype: String,
    /// The algorithm that ran.
    pub algorithm: String,
    /// Microseconds for one call: the slowest rank's, in the median round.
    pub time_us: f64,
    /// Wrong elements, on all ranks together.
    pub wrong: u64,
    /// On the mock: for one call, the most bytes that any device sends to other devices, or receives from them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub link_bytes: Option<u64>,
    /// For `dma-wake`: the share of a core that an idle proxy thread takes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_cpu: Option<f64>,
}

/// What one rank found for one size.
struct Measurement {
    time_us: f64,
    wrong: u64,
    algorithm: String,
    idle_cpu: Option<f64>,
}

impl Measurement {
    fn new(time_us: f64, wrong: u64, algorithm: impl ToString) -> Self {
        Self { time_us, wrong, algorithm: algorithm.to_string(), idle_cpu: None }
    }
}

impl Sweep {
    /// An eager f32 sum on symmetric buffers.
    pub fn new(op: Op, sizes: Vec<u64>) -> Self {
        Self {
            op,
            sizes,
            data_type: DataType::F32,
            reduce: Reduce::Sum,
            iterations: None,
            warmups: 5,
            graph: false,
            one_thread: false,
            algorithm: Algorithm::Auto,
            ordinary: false,
            peer: None,
        }
    }

    /// Rounds a size down to whole elements in each of the operation's pieces.
    fn usable(&self, bytes: u64, ranks: usize) -> u64 {
        let unit = (self.data_type.size() * self.op.pieces(ranks)) as u64;
        bytes / unit * unit
    }

    /// Measures each size in turn, and hands every rank the same rows. Collective.
    pub fn run(&self, team: &Team, mut on_row: impl FnMut(Row)) -> Result<()> {
        let stream = team.device().stream()?;
        let communicator = match self.op {
            Op::Collective(_) if self.peer.is_none() => {
                Some(Communicator::with_options(team, CommunicatorOptions::new().algorithm(self.algorithm))?)
            }
            _ => None,
        };
        let mut sizes: Vec<u64> = self.sizes.iter().map(|&bytes| self.usable(bytes, team.size())).collect();
        sizes.dedup();
        let largest = sizes.iter().max().map_or(0, |&bytes| bytes as usize);
        let peer =
            self.peer.as_ref().map(|path| Peer::open(team, path, largest, self.ordinary)).transpose()?;
        for bytes in if self.op.has_size() { sizes } else { vec![0] } {
            let (timer, size) = (Timer::new(self, team, &stream, bytes), bytes as usize);
            let found = match (self.op, &communicator) {
                (Op::Collective(kind), _) if let Some(peer) = &peer => peer.measure(&timer, kind, size),
                (Op::Collective(kind), Some(communicator)) => {
                    collective::measure(&timer, communicator, kind, size)
                }
                (Op::PutSignal, _) => one_sided::put_signal(&timer, size),
                (Op::HeapAlloc, _) => one_sided::heap_alloc(&timer, size),
                (Op::Copy, _) => one_sided::copy(&timer, size),
                (Op::DmaPutSignal, _) => dma::busy(&timer, size),
                (Op::DmaWake, _) => dma::after_idling(&timer, size),
                (Op::TeamBarrier | Op::Collective(_), _) => one_sided::team_barrier(&timer),
            }?;
            on_row(Row {
                op: self.op.to_string(),
                bytes,
                ranks: team.size(),
                dtype: self.data_type.to_string(),
                algorithm: found.algorithm,
                time_us: found.time_us,
                wrong: team.all_gather(found.wrong)?.into_iter().sum(),
                link_bytes: timer.link_bytes.get(),
                idle_cpu: found.idle_cpu,
            });
        }
        stream.synchronize()?;
        peer.map_or(Ok(()), |peer| peer.close(team))
    }
}
