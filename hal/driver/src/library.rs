//! Finding a shared library at run time, and its functions.

use std::error::Error as _;
use std::ffi::OsStr;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use parking_lot::Mutex;

use symgpu_hal::{Error, ErrorKind, Result};

/// A shared library. It is never unloaded, because drivers keep threads and exit handlers of their own.
#[derive(Debug)]
pub struct Library {
    handle: ManuallyDrop<libloading::Library>,
    path: String,
}

impl Library {
    /// Loads the file that the environment variable `variable` names or, if it is unset, the first of
    /// `candidates` that loads. `what` names the library in the [`Unavailable`](ErrorKind::Unavailable) error.
    ///
    /// # Safety
    ///
    /// Loading runs the library's initialisers.
    pub unsafe fn find(what: &str, variable: &str, candidates: &[impl AsRef<OsStr>]) -> Result<Self> {
        let unavailable = |cause: String| Error::new(ErrorKind::Unavailable, cause);
        if let Some(path) = std::env::var_os(variable).filter(|path| !path.is_empty()) {
            // SAFETY: the caller accepts the initialisers.
            return unsafe { Self::open(&path) }.map_err(|why| {
                unavailable(format!("cannot load {what} from {variable} ({why}); correct or unset it"))
            });
        }
        let mut reasons = Vec::new();
        for candidate in candidates {
            // SAFETY: as above.
            match unsafe { Self::open(candidate.as_ref()) } {
                Ok(library) => return Ok(library),
                Err(why) => reasons.push((candidate.as_ref().to_string_lossy(), why)),
            }
        }
        // A library that is there and does not load says more than those that are absent.
        let is_absent = |name: &str, why: &str| why.starts_with(name) && why.contains("No such file");
        let why = match reasons.iter().find(|(name, why)| !is_absent(name, why)) {
            Some((name, why)) => format!("{name}: {why}"),
            None => format!("no {}", reasons.iter().map(|(name, _)| &**name).collect::<Vec<_>>().join(", ")),
        };
        Err(unavailable(format!("cannot load {what} ({why}); install it, or set {variable} to its path")))
    }

    /// Loads exactly this file, or gives the loader's message.
    ///
    /// # Safety
    ///
    /// Loading runs the library's initialisers.
    pub unsafe fn open(path: &OsStr) -> Result<Self, String> {
        // SAFETY: the caller accepts the initialisers.
        match unsafe { libloading::Library::new(path) } {
            Ok(handle) => Ok(Self { handle: ManuallyDrop::new(handle), path: path.to_string_lossy().into() }),
            Err(error) => Err(error.source().map_or_else(|| error.to_string(), ToString::to_string)),
        }
    }

    /// The name or path that it was loaded by.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Looks a function up. A missing one is an [`Unavailable`](ErrorKind::Unavailable) error.
    ///
    /// # Safety
    ///
    /// `F` is a pointer to a function with the symbol's signature.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        unsafe { self.handle.get::<F>(name) }.map(|symbol| *symbol).map_err(|_| {
            let cause = format!("{} has no function {name}; install a newer version of it", self.path);
            Error::new(ErrorKind::Unavailable, cause)
        })
    }
}

/// The value in `slot`, which `load` makes on first use. A failure is not kept.
pub fn load_once<T>(slot: &Mutex<Option<Arc<T>>>, load: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
    match &mut *slot.lock() {
        Some(loaded) => Ok(loaded.clone()),
        empty => Ok(empty.insert(Arc::new(load()?)).clone()),
    }
}

/// Declares a table of C functions that return an `i32` status, with 0 for success.
///
/// Each function becomes a field that holds its pointer, and an unsafe method that turns a status into an
/// error through the table's own `fn failure(&self, call: &str, status: i32) -> Error`. `resolve(&Library)`
/// fills the table. A missing `optional` function gives [`Unsupported`](symgpu_hal::ErrorKind::Unsupported) when
/// it is called.
#[macro_export]
macro_rules! function_table {
    (
        $(#[$meta:meta])*
        $vis:vis struct $table:ident;
        required { $(fn $name:ident($($arg:ident: $ty:ty),* $(,)?);)* }
        optional { $(fn $maybe:ident($($maybe_arg:ident: $maybe_ty:ty),* $(,)?);)* }
    ) => {
        $(#[$meta])*
        #[allow(non_snake_case)]
        $vis struct $table {
            $($vis $name: unsafe extern "C" fn($($ty),*) -> i32,)*
            $($vis $maybe: Option<unsafe extern "C" fn($($maybe_ty),*) -> i32>,)*
        }

        // Callers that expect a particular status use the field and leave the method unused.
        #[allow(non_snake_case, dead_code, clippy::too_many_arguments)]
        impl $table {
            $vis unsafe fn resolve(library: &$crate::Library) -> ::symgpu_hal::Result<Self> {
                // SAFETY: the caller vouches that the library is the one that the table describes.
                unsafe {
                    Ok(Self {
                        $($name: library.function(stringify!($name))?,)*
                        $($maybe: library.function(stringify!($maybe)).ok(),)*
                    })
                }
            }

            $(#[inline]
            $vis unsafe fn $name(&self, $($arg: $ty),*) -> ::symgpu_hal::Result<()> {
                // SAFETY: the caller keeps the function's own contract.
                match unsafe { (self.$name)($($arg),*) } {
                    0 => Ok(()),
                    status => Err(self.failure(stringify!($name), status)),
                }
            })*

            $($vis unsafe fn $maybe(&self, $($maybe_arg: $maybe_ty),*) -> ::symgpu_hal::Result<()> {
                let Some(function) = self.$maybe else {
                    let reason = concat!("the library has no ", stringify!($maybe), "; install a newer one");
                    return Err(::symgpu_hal::Error::unsupported(reason));
                };
                // SAFETY: the caller keeps the function's own contract.
                match unsafe { function($($maybe_arg),*) } {
                    0 => Ok(()),
                    status => Err(self.failure(stringify!($maybe), status)),
                }
            })*
        }
    };
}
