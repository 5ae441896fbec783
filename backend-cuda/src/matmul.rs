//! Matrix multiply through cuBLASLt, which is loaded on first use.

use std::sync::OnceLock;

use symgpu_driver::{Library, MatmulDialect, MatmulLibrary};
use symgpu_hal::Result;
use symgpu_hal::raw::{Matmul, MatmulAlgorithm, MatmulOperands, MatmulProblem, Ordinal, RawStream};

use crate::{Cuda, toolkit};

struct CublasLt {
    library: MatmulLibrary,
    version: usize,
}

/// The numbers of `cublasLt.h` and `cublas_api.h`.
fn dialect() -> MatmulDialect {
    let mut dialect = MatmulDialect::default();
    dialect.prefix = "cublasLt";
    dialect.algorithm_words = 8;
    dialect.unsupported = &[8, 15];
    dialect.out_of_memory = 3;
    dialect.compute = [68, 77];
    dialect.operation = [0, 1];
    dialect.batch = [5, 6];
    dialect.transpose = [3, 4];
    dialect.epilogue = 7;
    dialect.bias = [8, 26];
    dialect.pre_activation = [11, 12, 13];
    dialect.alignment = Some([5, 6, 7, 8]);
    dialect.wide_sums = Some([3, 2]);
    dialect
}

impl CublasLt {
    fn load(driver_major: i32) -> Result<Self> {
        let candidates = toolkit::candidates("cublasLt", driver_major);
        // SAFETY: the library is cuBLASLt, which the dialect describes.
        unsafe {
            let library = Library::find("cuBLASLt", "SYMGPU_CUBLASLT_LIBRARY", &candidates)?;
            let version: unsafe extern "C" fn() -> usize = library.function("cublasLtGetVersion")?;
            Ok(Self { library: MatmulLibrary::new(&library, dialect())?, version: version() })
        }
    }
}

impl Cuda {
    fn cublas_lt(&self) -> Result<&'static CublasLt> {
        static LOADED: OnceLock<Result<CublasLt>> = OnceLock::new();
        LOADED.get_or_init(|| CublasLt::load(self.driver_version / 1000)).as_ref().map_err(Clone::clone)
    }
}

impl Matmul for Cuda {
    fn matmul_library(&self, _: Ordinal) -> Result<String> {
        let version = self.cublas_lt()?.version;
        Ok(format!("cuBLASLt {}.{}.{}", version / 10_000, version / 100 % 100, version % 100))
    }

    fn matmul_algorithms(
        &self,
        device: Ordinal,
        problem: &MatmulProblem,
        most_workspace: usize,
    ) -> Result<Vec<MatmulAlgorithm>> {
        let _current = self.enter_relaxed(device)?;
        self.cublas_lt()?.library.algorithms(device, problem, most_workspace)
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
        unsafe { self.cublas_lt()?.library.multiply(stream, problem, algorithm, operands) }
    }
}
