use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use symgpu_hal::raw::{
    Backend, Layer, Layered, MatmulAlgorithm, MatmulOperands, MatmulProblem, Ordinal, RawEvent, RawStream,
};
use symgpu_hal::{Activation, Error, Matmul, Matrix, MatrixMut, Platform, Result, bf16};
use symgpu_mock::Mock;

use crate::child;

/// What each algorithm takes. The last is offered, but does not run.
const MILLISECONDS: [u64; 4] = [3, 1, 2, 0];

/// Whether a stream is held, so that a call which loads code would block.
static IS_HELD: AtomicBool = AtomicBool::new(false);

/// A library with several algorithms, which notes each use.
struct Library {
    mock: Platform,
    version: String,
    used: Arc<Mutex<Vec<usize>>>,
}

// SAFETY: every multiply reaches the inner backend.
unsafe impl Layer for Library {
    fn inner(&self) -> &dyn Backend {
        self.mock.backend()
    }

    fn matmul_library(&self, _: Ordinal) -> Result<String> {
        Ok(self.version.clone())
    }

    fn matmul_algorithms(&self, _: Ordinal, _: &MatmulProblem, _: usize) -> Result<Vec<MatmulAlgorithm>> {
        assert!(!IS_HELD.load(SeqCst), "a search may load code, and work on the device is waiting");
        let algorithm = |index: usize| {
            let mut algorithm = MatmulAlgorithm::default();
            (algorithm.id[0], algorithm.workspace) = (index as u64, index * 4096);
            algorithm
        };
        Ok((0..MILLISECONDS.len()).map(algorithm).collect())
    }

    unsafe fn matmul(
        &self,
        stream: RawStream,
        problem: &MatmulProblem,
        algorithm: &MatmulAlgorithm,
        operands: &MatmulOperands,
    ) -> Result<()> {
        let index = algorithm.id[0] as usize;
        if MILLISECONDS[index] == 0 {
            return Err(Error::unsupported("not this one"));
        }
        self.used.lock().push(index);
        // SAFETY: the caller's promise. The mock checks that the workspace is as large as was asked for.
        unsafe {
            if algorithm.workspace > 0 {
                self.inner().fill(
                    stream,
                    operands.workspace,
                    symgpu_hal::raw::Pattern::U8(0),
                    algorithm.workspace,
                )?;
            }
            self.inner().matmul(stream, problem, algorithm, operands)
        }
    }

    unsafe fn elapsed(&self, _: RawEvent, _: RawEvent) -> Result<Duration> {
        Ok(Duration::from_millis(MILLISECONDS[*self.used.lock().last().unwrap()]))
    }
}

/// Multiplies with a library of this version and this setting changed, and prints how that was planned.
fn multiply(version: &str, setting: &str) -> Result<()> {
    let used = Arc::new(Mutex::new(Vec::new()));
    let library =
        Library { mock: Mock::new().devices(1).platform()?, version: version.into(), used: used.clone() };
    let stream = Platform::new(Arc::new(Layered(library))).device(0)?.stream()?;
    let (ones, halves) = (stream.upload(&[1.0f32; 16])?, stream.upload(&[bf16::ONE; 4])?);
    let (zeros, shifted, mut out) = (stream.zeros::<f32>(2)?, ones.slice(1..)?, stream.zeros::<f32>(4)?);
    let a = Matrix::new(&ones, 2, 2);
    let matmul = || match setting {
        "transposed" => Matmul::new(a, a.transposed()),
        "leading" => Matmul::new(a.leading(4), a),
        "misaligned" => Matmul::new(Matrix::new(&shifted, 2, 2), a),
        "bf16" => Matmul::new(Matrix::new(&halves, 2, 2), Matrix::new(&halves, 2, 2)),
        "tf32" => Matmul::new(a, a).tf32(true),
        "bias" => Matmul::new(a, a).bias(&zeros),
        "relu" => Matmul::new(a, a).activation(Activation::Relu),
        "addend" => Matmul::new(a, a).alpha(0.5).addend(1.0, a),
        "untuned" => Matmul::new(a, a).tuned(false),
        _ => Matmul::new(a, a),
    };
    IS_HELD.store(true, SeqCst);
    stream.callback(|_| {
        std::thread::sleep(Duration::from_millis(10));
        IS_HELD.store(false, SeqCst);
    })?;
    stream.matmul(MatrixMut::new(&mut out, 2, 2), matmul())?;
    let first = std::mem::take(&mut *used.lock());
    assert_eq!(stream.download(&out)?, [2.0; 4]);

    let before = stream.device().memory_usage().in_use;
    let graph = stream.capture(|stream| {
        (0..10).try_for_each(|_| stream.matmul(MatrixMut::new(&mut out, 2, 2), matmul()))
    })?;
    let chosen = first[first.len() - 1];
    assert_eq!(*used.lock(), [chosen; 10]);
    assert_eq!(stream.device().memory_usage().in_use - before, chosen * 4096, "a graph needs one workspace");
    stream.replay(&graph)?;
    assert_eq!(stream.download(&out)?, [2.0; 4]);
    println!("[{} {chosen}]", if first.len() > 1 { "tuned" } else { "took" });
    Ok(())
}

fn plan(cache: &Path, task: &str) -> String {
    let printed = child::output(task, &[("SYMGPU_CACHE_DIR", cache.as_os_str())]);
    printed.split(['[', ']']).nth(1).unwrap().to_owned()
}

#[test]
fn the_fastest_algorithm_is_found_once_for_each_library_and_setting() -> Result<()> {
    if let Some(task) = child::task() {
        let (version, setting) = task.split_once(' ').unwrap();
        return multiply(version, setting);
    }
    let cache = tempfile::tempdir().unwrap();
    let plan = |task: &str| plan(cache.path(), task);
    assert_eq!([plan("1 untuned"), plan("1 plain"), plan("1 plain")], ["took 0", "tuned 1", "took 1"]);

    let file = std::fs::read_dir(cache.path().join("matmul")).unwrap().next().unwrap().unwrap().path();
    let whole = std::fs::read(&file).unwrap();
    std::fs::write(&file, &whole[..whole.len() - 9]).unwrap();
    assert_eq!([plan("1 plain"), plan("1 plain")], ["tuned 1", "took 1"], "a damaged file is replaced");

    assert_eq!(plan("2 plain"), "tuned 1");
    for setting in ["transposed", "leading", "misaligned", "bf16", "tf32", "bias", "relu", "addend"] {
        assert_eq!(plan(&format!("1 {setting}")), "tuned 1", "{setting}");
    }
    assert_eq!(plan("1 plain"), "took 1");
    Ok(())
}
