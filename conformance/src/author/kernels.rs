//! Kernels that exist for the cases.

use symgpu_hal::{Device, Kernel, Module, Result};
use symgpu_kernels::source_with_header;

/// A file of CUDA or HIP C++, with the PTX that was generated from it.
pub(crate) struct TestKernels {
    pub name: &'static str,
    pub source: &'static str,
    pub ptx: &'static str,
}

/// `test_kernels!("dma")` stands for `dma.cu` and `dma.ptx` beside the calling file.
macro_rules! test_kernels {
    ($stem:literal) => {
        $crate::author::TestKernels {
            name: concat!($stem, ".cu"),
            source: include_str!(concat!($stem, ".cu")),
            ptx: include_str!(concat!($stem, ".ptx")),
        }
    };
}

pub(crate) use test_kernels;

impl TestKernels {
    /// Loads the PTX, or compiles the source where the device runs none.
    #[track_caller]
    pub fn load(&self, device: &Device) -> Result<Module> {
        match device.info().ptx_target {
            Some(_) => device.load_ptx(self.ptx),
            None => device.compile(&source_with_header(self.name, self.source)),
        }
    }

    /// One kernel of the file. In a team, get kernels before any rank queues work that waits.
    #[track_caller]
    pub fn kernel(&self, device: &Device, name: &str) -> Result<Kernel> {
        self.load(device)?.kernel(name)
    }
}
