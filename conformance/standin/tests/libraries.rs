//! A vendor's optional library that is missing or wrong gives a clear error, and the stream goes on working.

#![allow(dead_code)]

#[path = "drivers/child.rs"]
mod child;
#[path = "drivers/rig.rs"]
mod rig;

use symgpu_hal::{ErrorKind, Matmul, Matrix, MatrixMut, Platform};

use crate::rig::{CUDA_13, Driver, HIP_6_3};

fn refusals_mention(path: &str, text: impl Fn(&str) -> String) {
    let variables = ["CUBLASLT", "HIPBLASLT", "NCCL", "RCCL"].map(|name| format!("SYMGPU_{name}_LIBRARY"));
    child::on_each(&[CUDA_13, HIP_6_3], &variables.each_ref().map(|name| (name.as_str(), path)), |driver| {
        let platform = Platform::new(driver.load().unwrap());
        let stream = platform.device(0).unwrap().stream().unwrap();
        let (factor, mut out) = (stream.upload(&[2.0f32]).unwrap(), stream.upload(&[7.0f32]).unwrap());
        let factor = Matrix::new(&factor, 1, 1);
        let errors = [
            stream.matmul(MatrixMut::new(&mut out, 1, 1), Matmul::new(factor, factor)).unwrap_err(),
            platform.backend().network_engine().unwrap_err(),
        ];
        for (error, pair) in errors.iter().zip(variables.chunks(2)) {
            let expected = text(&pair[usize::from(matches!(driver, Driver::Hip(_)))]);
            assert!(error.kind() == ErrorKind::Unavailable && error.cause().contains(&expected), "{error:?}");
        }
        assert_eq!(stream.download(&out).unwrap(), [7.0]);
    });
}

#[test]
fn a_missing_library_names_its_variable() {
    refusals_mention("/dev/null/missing.so", str::to_owned);
}

#[test]
fn another_library_names_what_it_lacks() {
    refusals_mention("libm.so.6", |_| "libm.so.6 has no function".into());
}
