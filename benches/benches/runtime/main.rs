//! What the runtime costs on an NVIDIA GPU, beside the raw driver, cudarc's safe layer and PyTorch.
//!
//! `cargo bench -p symgpu-benches --bench runtime [-- FILTER]`. Every result is checked.

mod calls;
mod contest;
mod copies;
mod matmul;
mod soak;

use std::sync::Arc;
use std::time::Duration;

use criterion::Criterion;
use cudarc::driver::{CudaContext, CudaStream};
use symgpu::cuda::Cuda;
use symgpu::{Platform, Pod, Stream};

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// A stream of each library, on one device.
struct Gpu {
    stream: Stream,
    cudarc: Arc<CudaStream>,
}

fn random<T: Pod>(len: usize) -> Vec<T> {
    let mut values = vec![T::zeroed(); len];
    fastrand::fill(bytemuck::cast_slice_mut(&mut values));
    values
}

fn main() -> Outcome {
    let device = Platform::new(Cuda::load()?).device(0)?;
    println!("{device:?}, {}", device.platform().version());
    let gpu = Gpu { stream: device.stream()?, cudarc: CudaContext::new(0)?.new_stream()? };
    let mut criterion = Criterion::default()
        .sample_size(10)
        .nresamples(2000)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    for group in
        [calls::launch, calls::copy, calls::allocate, copies::pageable, copies::many, copies::permuted]
    {
        group(&mut criterion, &gpu)?;
    }
    matmul::bf16_cube(&mut criterion, &gpu)?;
    soak::million_steps(&mut criterion, &gpu)?;
    criterion.final_summary();
    Ok(())
}
