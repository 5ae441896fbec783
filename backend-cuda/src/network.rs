//! Messages between machines through NCCL, which is loaded on first use.

use std::sync::LazyLock;

use symgpu_hal::Result;
use symgpu_hal::driver::{Library, NetworkLibrary};
use symgpu_hal::raw::{Network, Ordinal, RawMessage, RawNetwork, RawStream};

use crate::Cuda;

fn engine() -> Result<&'static NetworkLibrary> {
    // SAFETY: the library is NCCL.
    static LOADED: LazyLock<Result<NetworkLibrary>> = LazyLock::new(|| unsafe {
        let library = Library::find("NCCL", "SYMGPU_NCCL_LIBRARY", &["libnccl.so.2"])?;
        NetworkLibrary::new(&library, "NCCL", "nccl")
    });
    LOADED.as_ref().map_err(Clone::clone)
}

impl Network for Cuda {
    fn network_engine(&self) -> Result<String> {
        Ok(engine()?.name().to_owned())
    }

    fn network_id(&self) -> Result<Vec<u8>> {
        engine()?.id()
    }

    fn open_network(&self, device: Ordinal, id: &[u8], rank: usize, size: usize) -> Result<RawNetwork> {
        let _current = self.enter_relaxed(device)?;
        engine()?.open(device, id, rank, size)
    }

    unsafe fn poll_network(&self, network: RawNetwork) -> Result<bool> {
        let _current = self.enter_relaxed(network.device)?;
        engine()?.poll(network)
    }

    unsafe fn exchange(
        &self,
        network: RawNetwork,
        stream: RawStream,
        sends: &[RawMessage],
        receives: &[RawMessage],
    ) -> Result<()> {
        let _current = self.enter_relaxed(network.device)?;
        // SAFETY: the caller's promise.
        unsafe { engine()?.exchange(network, stream, sends, receives) }
    }

    unsafe fn abort_network(&self, network: RawNetwork) -> Result<()> {
        let _current = self.enter_relaxed(network.device)?;
        engine()?.abort(network)
    }

    unsafe fn close_network(&self, network: RawNetwork) -> Result<()> {
        let _current = self.enter_relaxed(network.device)?;
        engine()?.close(network)
    }
}
