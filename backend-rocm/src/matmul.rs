//! Matrix multiply through hipBLASLt, which is loaded on first use.

use std::sync::LazyLock;

use symgpu_driver::{MatmulDialect, MatmulLibrary};
use symgpu_hal::Result;
use symgpu_hal::raw::{Matmul, MatmulAlgorithm, MatmulOperands, MatmulProblem, Ordinal, RawStream};

use crate::Rocm;
use crate::runtime::Runtime;

struct HipblasLt {
    library: MatmulLibrary,
    get_version: unsafe extern "C" fn(usize, *mut i32) -> i32,
}

/// The numbers of `hipblaslt.h` and `hipblas-common.h`, since ROCm 6.0.
fn dialect() -> MatmulDialect {
    let mut dialect = MatmulDialect::default();
    dialect.prefix = "hipblasLt";
    dialect.algorithm_words = 3;
    dialect.handle_for_each_stream = true;
    dialect.unsupported = &[7, 8];
    dialect.out_of_memory = 2;
    dialect.compute = [2, 6];
    dialect.operation = [111, 112];
    dialect.batch = [0, 1];
    dialect.transpose = [0, 1];
    dialect.epilogue = 2;
    dialect.bias = [3, 4];
    dialect.pre_activation = [10, 11, 12];
    dialect
}

fn load() -> Result<HipblasLt> {
    let runtime = Runtime::load()?;
    // Each major version of the library belongs to one of the runtime.
    let name = format!("libhipblaslt.so.{}", runtime.version.major() - 6);
    let names = [name.clone(), format!("/opt/rocm/lib/{name}")];
    // SAFETY: the library is hipBLASLt, which the dialect describes.
    unsafe {
        let library = runtime.companion("hipBLASLt", "SYMGPU_HIPBLASLT_LIBRARY", &names)?;
        let get_version = library.function("hipblasLtGetVersion")?;
        Ok(HipblasLt { library: MatmulLibrary::new(&library, dialect())?, get_version })
    }
}

fn hipblas_lt() -> Result<&'static HipblasLt> {
    static LOADED: LazyLock<Result<HipblasLt>> = LazyLock::new(load);
    LOADED.as_ref().map_err(Clone::clone)
}

impl Matmul for Rocm {
    fn matmul_library(&self, device: Ordinal) -> Result<String> {
        let (loaded, _current) = (hipblas_lt()?, self.enter_relaxed(device)?);
        let mut version = 0;
        // SAFETY: the handle is live, which is all that the call can fail on.
        unsafe { (loaded.get_version)(loaded.library.handle(device)?, &mut version) };
        Ok(format!("hipBLASLt {}.{}.{}", version / 100_000, version / 100 % 1000, version % 100))
    }

    fn matmul_algorithms(
        &self,
        device: Ordinal,
        problem: &MatmulProblem,
        most_workspace: usize,
    ) -> Result<Vec<MatmulAlgorithm>> {
        let _current = self.enter_relaxed(device)?;
        hipblas_lt()?.library.algorithms(device, problem, most_workspace)
    }

    unsafe fn matmul(
        &self,
        stream: RawStream,
        problem: &MatmulProblem,
        algorithm: &MatmulAlgorithm,
        operands: &MatmulOperands,
    ) -> Result<()> {
        let _current = self.enter_relaxed(stream.device)?;
        // SAFETY: the caller's promise.
        unsafe { hipblas_lt()?.library.multiply(stream, problem, algorithm, operands) }
    }
}
