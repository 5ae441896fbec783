//! Messages between machines through NCCL, which is loaded on first use.

use std::sync::LazyLock;

use symgpu_driver::{Library, NetworkBackend, NetworkLibrary};
use symgpu_hal::Result;
use symgpu_hal::raw::Ordinal;

use crate::Cuda;

impl NetworkBackend for Cuda {
    fn network_library(&self) -> Result<&NetworkLibrary> {
        // SAFETY: the library is NCCL.
        static LOADED: LazyLock<Result<NetworkLibrary>> = LazyLock::new(|| unsafe {
            let library = Library::find("NCCL", "SYMGPU_NCCL_LIBRARY", &["libnccl.so.2"])?;
            NetworkLibrary::new(&library, "NCCL", "nccl")
        });
        LOADED.as_ref().map_err(Clone::clone)
    }

    fn make_current(&self, device: Ordinal) -> Result<impl Sized> {
        self.enter_relaxed(device)
    }
}

symgpu_driver::impl_network!(Cuda);
