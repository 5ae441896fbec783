//! A large multiply, in turns with PyTorch in a child process.

use std::cell::LazyCell;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use criterion::Criterion;
use symgpu::{Matmul, Matrix, MatrixMut, bf16};

use crate::contest::Contest;
use crate::{Gpu, Outcome};

const SIDE: usize = 8192;
/// The GPU slows down as it draws more power, so a turn is long enough for that to set in.
const LEAST_REPEATS: u64 = 30;

struct Torch {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Torch {
    fn start() -> Self {
        let mut command = Command::new("python3");
        command.args(["-c", include_str!("torch_matmul.py"), &SIDE.to_string()]);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("python3 should start");
        let mut torch = Self { answers: BufReader::new(child.stdout.take().unwrap()).lines(), child };
        println!("PyTorch {}", torch.answer());
        torch
    }

    fn answer(&mut self) -> String {
        self.answers.next().expect("this benchmark needs PyTorch with CUDA").unwrap()
    }

    fn time(&mut self, count: u64) -> Duration {
        writeln!(self.child.stdin.as_ref().unwrap(), "{count}").unwrap();
        Duration::from_secs_f64(self.answer().parse().unwrap())
    }
}

impl Drop for Torch {
    fn drop(&mut self) {
        // This closes its input, which ends it.
        let _ = self.child.wait();
    }
}

/// Repeats at least [`LEAST_REPEATS`] times, and scales the time back to `count`.
fn sustained(mut timer: impl FnMut(u64) -> Duration) -> impl FnMut(u64) -> Duration {
    move |count| timer(count.max(LEAST_REPEATS)).mul_f64(count as f64 / count.max(LEAST_REPEATS) as f64)
}

pub fn bf16_cube(criterion: &mut Criterion, Gpu { stream, .. }: &Gpu) -> Outcome {
    let uniform =
        || (0..SIDE * SIDE).map(|_| bf16::from_f32(fastrand::f32() * 2.0 - 1.0)).collect::<Vec<_>>();
    let values = LazyCell::new(|| [uniform(), uniform()]);
    let factors = LazyCell::new(|| values.each_ref().map(|values| stream.upload(values).unwrap()));
    let (mut out, mut torch) = (stream.alloc::<bf16>(SIDE * SIDE)?, None);
    let ours = |count| {
        let [a, b] = factors.each_ref().map(|factor| Matrix::new(factor, SIDE, SIDE));
        let start = Instant::now();
        (0..count)
            .for_each(|_| stream.matmul(MatrixMut::new(&mut out, SIDE, SIDE), Matmul::new(a, b)).unwrap());
        stream.synchronize().unwrap();
        start.elapsed()
    };
    let has_run = Contest::new("8192-cubed bf16 multiply")
        .timed("PyTorch", sustained(|count| torch.get_or_insert_with(Torch::start).time(count)))
        .timed("symgpu", sustained(ours))
        .run(criterion);
    if has_run {
        println!("{}", stream.device().matmul_library()?);
        let (got, [a, b]) = (stream.download(&out)?, &*values);
        for (row, column) in (0..200).map(|_| (fastrand::usize(..SIDE), fastrand::usize(..SIDE))) {
            let exact: f64 =
                (0..SIDE).map(|at| a[row * SIDE + at].to_f64() * b[at * SIDE + column].to_f64()).sum();
            assert!((got[row * SIDE + column].to_f64() - exact).abs() <= exact.abs() / 128.0 + 0.01);
        }
    }
    Ok(())
}
