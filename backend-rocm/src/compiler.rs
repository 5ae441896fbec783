//! Compiling source with hiprtc.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use parking_lot::Mutex;
use symgpu_driver::{Compiler, CompilerSymbols, load_once};
use symgpu_hal::raw::Source;
use symgpu_hal::{Error, ErrorKind, Result};

use crate::runtime::{Runtime, Version};

/// Options that would name an architecture behind the check's back.
const TARGET_OPTIONS: [&str; 5] =
    ["--offload-arch", "--gpu-architecture", "--amdgpu-target", "--cuda-gpu-arch", "-mcpu"];

struct Hiprtc {
    compiler: Compiler,
    version: Version,
    /// hiprtc crashes on an architecture that it does not know.
    architectures: Vec<String>,
}

impl Hiprtc {
    fn load() -> Result<Self> {
        let runtime = Runtime::load()?;
        let version = runtime.version;
        let names = [format!("libhiprtc.so.{}", version.major()), "libhiprtc.so".into()];
        // SAFETY: the library is hiprtc.
        let compiler = unsafe {
            let library = runtime.companion("hiprtc", "SYMGPU_HIPRTC_LIBRARY", &names)?;
            Compiler::new(&library, CompilerSymbols::new("hiprtc", "Code"), &version.to_string())?
        };
        Ok(Self { compiler, version, architectures: known_architectures(&runtime)? })
    }
}

/// Asks comgr, which hiprtc compiles with.
fn known_architectures(runtime: &Runtime) -> Result<Vec<String>> {
    let major = if runtime.version < Version::new(6, 4) { 2 } else { 3 };
    let names = [format!("libamd_comgr.so.{major}"), "libamd_comgr.so".into()];
    // SAFETY: the library is comgr, whose names are static strings such as "amdgcn-amd-amdhsa--gfx942".
    unsafe {
        let library = runtime.companion("ROCm's code object manager", "SYMGPU_COMGR_LIBRARY", &names)?;
        let get_count: unsafe extern "C" fn(*mut usize) -> i32 =
            library.function("amd_comgr_get_isa_count")?;
        let get_name: unsafe extern "C" fn(usize, *mut *const c_char) -> i32 =
            library.function("amd_comgr_get_isa_name")?;
        let mut count = 0;
        require_success(get_count(&mut count))?;
        let architecture = |index| {
            let mut name = std::ptr::null();
            require_success(get_name(index, &mut name))?;
            let name = (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy());
            Ok(name.and_then(|name| Some(name.split_once("--")?.1.to_owned())))
        };
        (0..count).map(architecture).filter_map(Result::transpose).collect()
    }
}

/// The list is kept for good, so a part of it must not pass for the whole.
fn require_success(status: i32) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let cause =
        format!("comgr cannot list its architectures (status {status}); check the installation of ROCm");
    Err(Error::new(ErrorKind::Driver, cause))
}

pub(crate) fn compile(architecture: &str, source: &Source) -> Result<Vec<u8>> {
    static LOADED: Mutex<Option<Arc<Hiprtc>>> = Mutex::new(None);
    let hiprtc = load_once(&LOADED, Hiprtc::load)?;
    if !hiprtc.architectures.iter().any(|known| known == architecture) {
        let (version, known) = (hiprtc.version, hiprtc.architectures.join(", "));
        return Err(Error::unsupported(format!(
            "{version} cannot compile for the architecture '{architecture}'; install a newer ROCm, \
             or use one of {known}"
        )));
    }
    if let Some(option) =
        source.options.iter().find(|option| TARGET_OPTIONS.iter().any(|name| option.starts_with(name)))
    {
        return Err(Error::invalid(format!(
            "the option '{option}' names a target, which is already set; remove it"
        )));
    }
    hiprtc.compiler.compile(source, &[format!("--offload-arch={architecture}")])
}
