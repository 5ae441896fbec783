//! The library's own kernels, loaded once for each device.

use std::time::Duration;

use parking_lot::Mutex;
use symgpu_hal::{Device, Error, Kernel, Module, Result};

use crate::DeviceCode;

/// Compiling from source takes seconds, so only a compiler that hangs reaches this.
const LOAD_TIMEOUT: Duration = Duration::from_secs(600);

/// The files that are loaded, or `None` while some thread is at it.
#[derive(Default)]
struct Library(Mutex<Vec<(&'static str, Option<Module>)>>);

/// The kernel `name` of `device/{file}.cu`. The first call for a file loads it, which waits for running
/// kernels and holds up launches, so make it before any rank can be waiting.
pub(crate) fn kernel(device: &Device, file: &'static str, name: &str) -> Result<Kernel> {
    module(device, file)?.kernel(name)
}

/// As [`kernel`], for the whole file.
pub(crate) fn module(device: &Device, file: &'static str) -> Result<Module> {
    let library = device.extension::<Library>();
    // Ranks that share a device wait for one load. No lock is held meanwhile: the mock may switch threads.
    let loaded = device.platform().wait_for(&"another thread to load kernels", LOAD_TIMEOUT, || {
        let mut files = library.0.lock();
        Ok(match files.iter().find(|(name, _)| *name == file) {
            Some((_, module)) => module.clone().map(Some),
            None => {
                files.push((file, None));
                Some(None)
            }
        })
    })?;
    if let Some(module) = loaded {
        return Ok(module);
    }
    let result = load(device, file);
    let mut files = library.0.lock();
    files.retain(|(name, _)| *name != file);
    files.extend(result.iter().map(|module| (file, Some(module.clone()))));
    result
}

fn load(device: &Device, file: &str) -> Result<Module> {
    let code = DeviceCode::all().find(|code| code.name() == file);
    let code = code.ok_or_else(|| Error::invalid(format!("the library has no device code named {file}")))?;
    match device.info().ptx_target {
        Some(newest) if newest >= code.ptx_target() => device.load_ptx(code.ptx()),
        Some(newest) => {
            let needed = code.ptx_target();
            Err(Error::unsupported(format!(
                "the {file} kernels need sm_{needed}, and this device is sm_{newest}"
            )))
        }
        None => device.compile(&code.source()),
    }
}
