//! Choosing among a library's algorithms by timing them, once for each kind of GPU.

use std::time::Duration;

use symgpu_base::disk_cache::DiskCache;
use symgpu_base::error::{Error, ErrorKind, Result};

use crate::allocator::Uncached;
use crate::device::Device;
use crate::memory::buffer::Buffer;
use crate::raw::{MatmulAlgorithm, MatmulOperands, MatmulProblem, MatrixLayout};
use crate::stream::queue::Stream;
use crate::submit::Usage;
use crate::view::AsView;

const CACHE_VERSION: u32 = 1;
const MOST_WORKSPACE: usize = 32 << 20;
/// Larger operands of a trial go back to the driver, as nothing may need their size again.
const MOST_CACHED: usize = 1 << 20;
const ROUNDS: usize = 3;
/// A short multiply is repeated for about this long in each round.
const SAMPLE: Duration = Duration::from_micros(500);
const MOST_REPEATS: u32 = 32;
/// Timing is noisy, so the library's favourite stays unless another takes less than this share of its time.
const CLEAR_WIN: f64 = 0.98;

/// The algorithm for a problem, or `None` if the library has none.
pub(crate) fn choose(
    device: &Device,
    problem: &MatmulProblem,
    tuned: bool,
) -> Result<Option<MatmulAlgorithm>> {
    let backend = device.platform().backend();
    let offered = device.platform().when_quiet(device.ordinal(), || {
        backend.matmul_algorithms(device.ordinal(), problem, MOST_WORKSPACE)
    })?;
    if offered.len() < 2 || !tuned {
        return Ok(offered.first().copied());
    }
    let (info, library) = (device.info(), backend.matmul_library(device.ordinal())?);
    let key = (library, &info.name, &info.architecture, info.multiprocessors, MOST_WORKSPACE, problem);
    let key = serde_json::to_vec(&key).map_err(|error| Error::new(ErrorKind::System, error.to_string()))?;
    let cache = DiskCache::named("matmul", CACHE_VERSION);
    // The file only picks among what the library offers, so its bytes never reach the library.
    let stored = cache.get(&key);
    if let Some(known) = offered.iter().find(|it| stored.as_deref() == Some(bytemuck::bytes_of(&it.id))) {
        return Ok(Some(*known));
    }
    match Trial::new(device, problem, &offered).and_then(|trial| trial.fastest(&offered)) {
        Ok(fastest) => {
            cache.put(&key, bytemuck::bytes_of(&fastest.id));
            Ok(Some(fastest))
        }
        Err(error) if matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::Unsupported) => {
            tracing::debug!(%error, "the plan is not tuned");
            Ok(Some(offered[0]))
        }
        Err(error) => Err(error),
    }
}

/// A problem on a stream and on memory of its own, so that the caller's data and capture are left alone.
struct Trial<'a> {
    stream: Stream,
    problem: &'a MatmulProblem,
    operands: MatmulOperands,
    memory: Vec<Buffer<Noise>>,
}

/// Speed depends on the data. Each half is a modest number in all three types.
type Noise = [u16; 1024];

impl<'a> Trial<'a> {
    fn new(device: &Device, problem: &'a MatmulProblem, offered: &[MatmulAlgorithm]) -> Result<Self> {
        let stream = device.stream()?;
        let noise: Noise = std::array::from_fn(|at| {
            ((at * at) as u32).wrapping_mul(0x9e37_79b9).rotate_left(16) as u16 & 0x83ff | 0x3c00
        });
        let mut memory = Vec::new();
        let mut allocate = |bytes: usize| {
            let uncached = (bytes > MOST_CACHED).then(Uncached::enter);
            let mut buffer = stream.alloc(bytes.div_ceil(size_of::<Noise>()))?;
            drop(uncached);
            stream.fill(&mut buffer, noise)?;
            let address = buffer.view().address();
            memory.push(buffer);
            Ok::<_, Error>(address)
        };
        let workspace = allocate(offered.iter().map(|it| it.workspace).max().unwrap_or(0))?;
        let mut operand = |layout: Option<MatrixLayout>| {
            allocate(layout.map_or(0, |it| it.span(problem.batch) * it.scalar.size()))
        };
        let operands = MatmulOperands {
            alpha: 1.0,
            beta: if problem.addend.is_some() { 1.0 } else { 0.0 },
            a: operand(Some(problem.a))?,
            b: operand(Some(problem.b))?,
            addend: operand(problem.addend)?,
            bias: operand(problem.bias)?,
            pre_activation: operand(problem.pre_activation)?,
            out: operand(Some(problem.out))?,
            workspace,
        };
        Ok(Self { stream, problem, operands, memory })
    }

    fn run(&self, algorithm: &MatmulAlgorithm) -> Result<()> {
        let mut usage = Usage::new();
        for buffer in &self.memory {
            usage.touch(buffer.view());
        }
        // SAFETY: the algorithm was offered for the problem, and `usage` keeps operands that fit it.
        self.stream.enqueue(&usage, |backend, stream| unsafe {
            backend.matmul(stream, self.problem, algorithm, &self.operands)
        })
    }

    fn time(&self, algorithm: &MatmulAlgorithm, repeats: u32) -> Result<Duration> {
        let start = self.stream.record_timed()?;
        (0..repeats).try_for_each(|_| self.run(algorithm))?;
        self.stream.record_timed()?.elapsed_since(&start)
    }

    fn fastest(&self, offered: &[MatmulAlgorithm]) -> Result<MatmulAlgorithm> {
        let _span = tracing::debug_span!("tune a multiply", algorithms = offered.len()).entered();
        let mut entrants = Vec::new();
        for algorithm in offered {
            match self.stream.platform().when_quiet(self.stream.device().ordinal(), || self.run(algorithm)) {
                Ok(()) => entrants.push((*algorithm, [Duration::ZERO; ROUNDS])),
                Err(error) if error.kind() == ErrorKind::Unsupported => {}
                Err(error) => return Err(error),
            }
        }
        let (favourite, _) = *entrants.first().ok_or_else(|| Error::unsupported("no algorithm runs"))?;
        let repeats = (SAMPLE.div_duration_f64(self.time(&favourite, 1)?) as u32).clamp(1, MOST_REPEATS);
        // Taking turns spreads a change of the clock rate over all of them.
        for round in 0..ROUNDS {
            for (algorithm, times) in &mut entrants {
                times[round] = self.time(algorithm, repeats)?;
            }
        }
        entrants.iter_mut().for_each(|(_, times)| times.sort());
        let to_beat = entrants[0].1[ROUNDS / 2].mul_f64(CLEAR_WIN);
        let medians = entrants.iter().map(|(algorithm, times)| (times[ROUNDS / 2], algorithm));
        let winner = medians.filter(|&(time, _)| time < to_beat).min_by_key(|&(time, _)| time);
        Ok(winner.map_or(favourite, |(_, algorithm)| *algorithm))
    }
}
