//! The kernels of `device/one_sided.cu`, and what their launches use.

use std::sync::OnceLock;

use symgpu_hal::extend::{Arguments, Serial};
use symgpu_hal::{Argument, Device, Kernel, Result, View};
use symgpu_team::Team;
use symgpu_team::extend::Preload;

use crate::library;

pub(super) struct Kernels {
    pub put_with_signal: Kernel,
    pub put_with_locked_add: Kernel,
    pub copy_rows: Kernel,
    pub wait_for_signal: Kernel,
    pub stream_barrier: Kernel,
}

// By a rank's first put, a kernel of its peer may already be waiting for it, and a load would wait for that.
inventory::submit!(Preload::new(|device| with_kernels(device, |_| Ok(()))));

pub(super) fn with_kernels(device: &Device, body: impl FnOnce(&Kernels) -> Result<()>) -> Result<()> {
    let loaded = device.extension::<OnceLock<Kernels>>();
    if let Some(kernels) = loaded.get() {
        return body(kernels);
    }
    let kernel = |name| library::kernel(device, "one_sided", name);
    let kernels = Kernels {
        put_with_signal: kernel("put_with_signal")?,
        put_with_locked_add: kernel("put_with_locked_add")?,
        copy_rows: kernel("copy_rows")?,
        wait_for_signal: kernel("wait_for_signal")?,
        stream_barrier: kernel("stream_barrier")?,
    };
    body(loaded.get_or_init(|| kernels))
}

/// A pointer to some rank's copy of a range.
#[derive(Clone, Copy)]
pub(super) struct Pointer<'a> {
    pub team: &'a Team,
    /// This rank's copy, which keeps all of them.
    pub view: View<'a, u8>,
    pub address: u64,
}

impl Argument for Pointer<'_> {
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
        arguments.value(self.address).usage().touch(self.view).depend_on(self.team.error_state());
        Ok(())
    }
}

/// No parameter. It orders the launch after the others that name the serial.
pub(super) struct OrderedBy<'a>(pub &'a Serial);

impl Argument for OrderedBy<'_> {
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
        arguments.usage().serialize(self.0);
        Ok(())
    }
}
