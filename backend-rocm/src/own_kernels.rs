//! The kernels of `own_kernels.hip`, which replace HIP's own fills, word operations and some copies.

use std::slice;

use bytemuck::Pod;
use symgpu_driver::{ScopeGuard, undo};
use symgpu_hal::Result;
use symgpu_hal::raw::{Launch, Modules, Ordinal, RawArguments, RawKernel, RawStream, Source};

use crate::Rocm;

#[derive(Clone, Copy)]
pub(crate) struct OwnKernels {
    pub(crate) word_ops: RawKernel,
    pub(crate) fill: RawKernel,
    pub(crate) copy: RawKernel,
}

impl Rocm {
    /// The module is loaded on first use and stays.
    pub(crate) fn own_kernels(&self, device: Ordinal) -> Result<OwnKernels> {
        let state = self.device_state(device)?;
        if let Some(&kernels) = state.own_kernels.get() {
            return Ok(kernels);
        }
        let _alone = state.loading_own_kernels.lock();
        if let Some(&kernels) = state.own_kernels.get() {
            return Ok(kernels);
        }
        let image = self.compile(device, &Source::new("own_kernels.hip", include_str!("own_kernels.hip")))?;
        // SAFETY: the image is the compiler's, and nothing has used the module when it is unloaded.
        unsafe {
            let module = self.load_module(device, &image)?;
            let loaded = undo(|| self.unload_module(module));
            let kernel = |name| self.kernel(module, name).map(|(kernel, _)| kernel);
            let kernels = OwnKernels {
                word_ops: kernel("symgpu_word_ops")?,
                fill: kernel("symgpu_fill")?,
                copy: kernel("symgpu_copy")?,
            };
            ScopeGuard::into_inner(loaded);
            Ok(*state.own_kernels.get_or_init(|| kernels))
        }
    }

    /// # Safety
    ///
    /// `job` is the kernel's one parameter, and what it names stays valid.
    pub(crate) unsafe fn launch_own(
        &self,
        stream: RawStream,
        kernel: RawKernel,
        launch: Launch,
        job: impl Pod,
    ) -> Result<()> {
        let field = 0..size_of_val(&job);
        let arguments = RawArguments { bytes: bytemuck::bytes_of(&job), fields: slice::from_ref(&field) };
        // SAFETY: the caller's promise.
        unsafe { self.launch_kernel(stream, kernel, &launch, arguments) }
    }
}
