//! Messages between machines through RCCL, which is loaded on first use.

use std::sync::LazyLock;

use symgpu_driver::{NetworkBackend, NetworkLibrary};
use symgpu_hal::Result;
use symgpu_hal::raw::Ordinal;

use crate::Rocm;
use crate::runtime::Runtime;

impl NetworkBackend for Rocm {
    fn network_library(&self) -> Result<&NetworkLibrary> {
        // SAFETY: the library is RCCL.
        static LOADED: LazyLock<Result<NetworkLibrary>> = LazyLock::new(|| unsafe {
            let names = ["librccl.so.1".into(), "/opt/rocm/lib/librccl.so.1".into()];
            let library = Runtime::load()?.companion("RCCL", "SYMGPU_RCCL_LIBRARY", &names)?;
            NetworkLibrary::new(&library, "RCCL", "nccl")
        });
        LOADED.as_ref().map_err(Clone::clone)
    }

    fn make_current(&self, device: Ordinal) -> Result<impl Sized> {
        self.enter_relaxed(device)
    }
}

symgpu_driver::impl_network!(Rocm);
