//! Loading one's own kernels on any backend.

use symgpu_hal::{Device, Module, Result};

/// Loads `ptx` where the device runs PTX, and elsewhere compiles `source` with the device header at hand.
///
/// With both in the program, it needs no compiler on NVIDIA or on the mock, and still runs on AMD.
///
/// ```
/// # #[cfg(feature = "mock")] {
/// # let device = symgpu::Backend::Mock.open()?.device(0)?;
/// # let ptx = ".version 7.0 .target sm_70 .address_size 64 .visible .entry idle() { ret; }";
/// let source = "#include \"symgpu.cuh\"\nSYMGPU_KERNEL void idle() {}";
/// assert_eq!(symgpu::load_code(&device, ptx, source)?.kernel("idle")?.name(), "idle");
/// # }
/// # Ok::<(), symgpu::Error>(())
/// ```
#[track_caller]
pub fn load_code(device: &Device, ptx: &str, source: &str) -> Result<Module> {
    match device.info().ptx_target {
        Some(_) => device.load_ptx(ptx),
        None => device.compile(&symgpu_kernels::source_with_header("kernels.cu", source)),
    }
}
