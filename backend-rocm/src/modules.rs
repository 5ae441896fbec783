//! Modules and launches.

use std::ptr;

use symgpu_driver::{argument_pointers, c_string, no_such_kernel, terminated_image, written};
use symgpu_hal::raw::{
    Graphs, KernelInfo, Launch, Modules, Ordinal, RawArguments, RawKernel, RawModule, RawStream, Source,
};
use symgpu_hal::{Error, ErrorKind, Result};

use crate::api::{KERNEL_MAX_THREADS, KERNEL_SHARED_MEMORY};
use crate::runtime::Version;
use crate::status::NOT_FOUND;
use crate::{Rocm, compiler};

/// How a code object, a bundle of them and a compressed bundle begin.
const MAGIC: [&[u8]; 3] = [b"\x7fELF", b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"];

// SAFETY: the runtime copies the arguments before a launch returns.
unsafe impl Modules for Rocm {
    fn compile(&self, device: Ordinal, source: &Source) -> Result<Vec<u8>> {
        compiler::compile(&self.architecture(device)?, source)
    }

    unsafe fn load_module(&self, device: Ordinal, image: &[u8]) -> Result<RawModule> {
        // The runtime would read sizes from whatever it is given.
        if !MAGIC.iter().any(|magic| image.starts_with(magic)) {
            let cause = "the image is not an AMD code object; ROCm cannot load PTX, so compile the source";
            return Err(Error::new(ErrorKind::InvalidKernel, cause));
        }
        let _current = self.enter_relaxed(device)?;
        let image = terminated_image(image);
        // SAFETY: the caller vouches for the binary.
        let module = written(|module| unsafe { self.api.hipModuleLoadData(module, image.as_ptr().cast()) })?;
        Ok(RawModule { device, id: module as u64 })
    }

    unsafe fn unload_module(&self, module: RawModule) -> Result<()> {
        let _current = self.enter_relaxed(module.device)?;
        // SAFETY: the caller gives the module up.
        unsafe { self.api.hipModuleUnload(module.id as _) }
    }

    unsafe fn kernel(&self, module: RawModule, name: &str) -> Result<(RawKernel, KernelInfo)> {
        let _current = self.enter_relaxed(module.device)?;
        let symbol = c_string("the kernel's name", name)?;
        // SAFETY: the module is live.
        let function = written(|function| unsafe {
            self.api.hipModuleGetFunction(function, module.id as _, symbol.as_ptr())
        })
        .map_err(|error| if error.vendor_code() == Some(NOT_FOUND) { no_such_kernel(name) } else { error })?;
        // SAFETY: the function lives as long as its module.
        let get =
            |attribute| written(|value| unsafe { self.api.hipFuncGetAttribute(value, attribute, function) });
        let mut info = KernelInfo::default();
        info.static_shared_memory = get(KERNEL_SHARED_MEMORY)? as usize;
        info.max_threads_per_block = Some(get(KERNEL_MAX_THREADS)? as u32);
        Ok((RawKernel { device: module.device, id: function as u64 }, info))
    }

    unsafe fn blocks_per_multiprocessor(
        &self,
        kernel: RawKernel,
        threads: u32,
        shared: usize,
    ) -> Result<u32> {
        let _current = self.enter(kernel.device)?;
        // SAFETY: the kernel is live.
        let blocks = written(|blocks| unsafe {
            self.api.hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(
                blocks,
                kernel.id as _,
                threads as i32,
                shared,
            )
        })?;
        Ok(blocks as u32)
    }

    unsafe fn launch(
        &self,
        stream: RawStream,
        kernel: RawKernel,
        launch: &Launch,
        arguments: RawArguments<'_>,
    ) -> Result<()> {
        self.unblocked_streams.note_may_wait(stream);
        // SAFETY: the caller's promise.
        unsafe { self.launch_kernel(stream, kernel, launch, arguments) }
    }
}

impl Rocm {
    /// # Safety
    ///
    /// As for [`Modules::launch`].
    pub(crate) unsafe fn launch_kernel(
        &self,
        stream: RawStream,
        kernel: RawKernel,
        launch: &Launch,
        arguments: RawArguments<'_>,
    ) -> Result<()> {
        let _current = self.enter(stream.device)?;
        let escapes_capture = launch.cooperative && self.runtime.version < Version::new(7, 0);
        // SAFETY: the stream is live.
        if escapes_capture && unsafe { self.is_capturing(stream)? } {
            // The runtime would run it at once.
            return Err(Error::unsupported("capturing a cooperative launch needs ROCm 7"));
        }
        let ([gx, gy, gz], [bx, by, bz]) = (launch.grid, launch.block);
        let shared = launch.shared_memory.try_into().unwrap_or(u32::MAX);
        let (api, function, stream) = (&self.api, kernel.id as _, stream.id as _);
        // SAFETY: the caller vouches for the arguments and for all that the kernel touches.
        argument_pointers(arguments, |pointers| unsafe {
            if launch.cooperative {
                api.hipModuleLaunchCooperativeKernel(
                    function, gx, gy, gz, bx, by, bz, shared, stream, pointers,
                )
            } else {
                api.hipModuleLaunchKernel(
                    function,
                    gx,
                    gy,
                    gz,
                    bx,
                    by,
                    bz,
                    shared,
                    stream,
                    pointers,
                    ptr::null_mut(),
                )
            }
        })
    }
}
