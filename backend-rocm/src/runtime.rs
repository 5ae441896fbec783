//! Finding ROCm's libraries.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use symgpu_driver::{Library, load_once};
use symgpu_hal::{Error, ErrorKind, Result};

/// A version as `hipRuntimeGetVersion` counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(i32);

impl Version {
    pub(crate) const fn new(major: i32, minor: i32) -> Self {
        Self(major * 10_000_000 + minor * 100_000)
    }

    pub(crate) fn major(self) -> i32 {
        self.0 / 10_000_000
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HIP {}.{}.{}", self.major(), self.0 / 100_000 % 100, self.0 % 100_000)
    }
}

/// The runtime's library, loaded and not yet started.
pub(crate) struct Runtime {
    pub(crate) library: Library,
    pub(crate) version: Version,
}

impl Runtime {
    pub(crate) fn load() -> Result<Arc<Self>> {
        static LOADED: Mutex<Option<Arc<Runtime>>> = Mutex::new(None);
        load_once(&LOADED, Self::find)
    }

    fn find() -> Result<Self> {
        let names = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];
        let roots = std::env::var_os("ROCM_PATH").map(PathBuf::from).into_iter().chain(["/opt/rocm".into()]);
        let mut candidates = names.map(PathBuf::from).to_vec();
        candidates.extend(roots.flat_map(|root| names.map(|name| root.join("lib").join(name))));
        let mut version = 0;
        // SAFETY: the library is the HIP runtime, and this is the function's signature.
        let (library, status) = unsafe {
            let library = Library::find("the HIP runtime", "SYMGPU_HIP_LIBRARY", &candidates)?;
            let get: unsafe extern "C" fn(*mut i32) -> i32 = library.function("hipRuntimeGetVersion")?;
            (library, get(&mut version))
        };
        let version = Version(version);
        if status != 0 {
            let cause = format!("{} does not tell its version; check the ROCm installation", library.path());
            return Err(Error::new(ErrorKind::Unavailable, cause).with_vendor_code(status));
        }
        if version < Version::new(6, 0) {
            let cause = format!("the runtime is {version}; install ROCm 6 or newer");
            return Err(Error::new(ErrorKind::Unavailable, cause));
        }
        Ok(Self { library, version })
    }

    /// Loads another of ROCm's libraries, from the runtime's folder if it is there.
    ///
    /// # Safety
    ///
    /// Loading runs the library's initialisers.
    pub(crate) unsafe fn companion(&self, what: &str, variable: &str, names: &[String]) -> Result<Library> {
        let folder = Path::new(self.library.path()).parent().filter(|folder| folder != &Path::new(""));
        let beside = folder.into_iter().flat_map(|folder| names.iter().map(move |name| folder.join(name)));
        let candidates: Vec<_> = beside.chain(names.iter().map(PathBuf::from)).collect();
        // SAFETY: the caller accepts the initialisers.
        unsafe { Library::find(what, variable, &candidates) }
    }
}
