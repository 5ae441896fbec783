//! Compiling source with NVRTC.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use symgpu_driver::{Compiler, CompilerSymbols, Library, load_once};
use symgpu_hal::raw::Source;
use symgpu_hal::{Error, Result};

use crate::toolkit;

struct Nvrtc {
    to_cubin: Compiler,
    to_ptx: Compiler,
    /// The compute capabilities that this version knows.
    targets: Vec<i32>,
}

impl Nvrtc {
    fn load(driver_major: i32) -> Result<Self> {
        let candidates = toolkit::candidates("nvrtc", driver_major);
        // SAFETY: the library is NVRTC, and the array has the length that it asked for.
        unsafe {
            let library = Library::find("NVRTC", "SYMGPU_NVRTC_LIBRARY", &candidates)?;
            load_builtins(&library)?;
            let get_count: unsafe extern "C" fn(*mut i32) -> i32 =
                library.function("nvrtcGetNumSupportedArchs")?;
            let get_all: unsafe extern "C" fn(*mut i32) -> i32 =
                library.function("nvrtcGetSupportedArchs")?;
            let mut count = 0;
            get_count(&mut count);
            let mut targets = vec![0; count.max(0) as usize];
            if !targets.is_empty() {
                get_all(targets.as_mut_ptr());
            }
            let compiler = |output| Compiler::new(&library, CompilerSymbols::new("nvrtc", output), "");
            Ok(Self { to_cubin: compiler("CUBIN")?, to_ptx: compiler("PTX")?, targets })
        }
    }
}

/// NVRTC opens its built-ins by name, which fails in a folder that is off the loader's path, as a wheel's is.
unsafe fn load_builtins(nvrtc: &Library) -> Result<()> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the caller's library is NVRTC, and the other one is part of it.
    unsafe {
        nvrtc.function::<unsafe extern "C" fn(*mut i32, *mut i32) -> i32>("nvrtcVersion")?(
            &mut major, &mut minor,
        );
        let builtins =
            Path::new(nvrtc.path()).with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        // If they are elsewhere, NVRTC finds them or says so in its log.
        let _ = Library::open(builtins.as_os_str());
    }
    Ok(())
}

/// A cubin, which also loads on a driver that is older than NVRTC; or PTX, for a device that is newer.
pub(crate) fn compile(source: &Source, capability: u32, driver_major: i32) -> Result<Vec<u8>> {
    static LOADED: Mutex<Option<Arc<Nvrtc>>> = Mutex::new(None);
    let nvrtc = load_once(&LOADED, || Nvrtc::load(driver_major))?;
    let capability = capability as i32;
    match nvrtc.targets.iter().filter(|&&target| target <= capability).max() {
        Some(&target) if target == capability => {
            nvrtc.to_cubin.compile(source, &[format!("--gpu-architecture=sm_{target}")])
        }
        Some(target) => nvrtc.to_ptx.compile(source, &[format!("--gpu-architecture=compute_{target}")]),
        None => Err(Error::unsupported(format!(
            "this NVRTC cannot compile for sm_{capability}; set SYMGPU_NVRTC_LIBRARY to an older one"
        ))),
    }
}
