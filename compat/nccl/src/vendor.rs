//! Handing a job that spans machines to the real NCCL or RCCL.

use std::sync::LazyLock;

use libloading::Library;
use symgpu::{Error, ErrorKind, Job, Result};

const VARIABLE: &str = "SYMGPU_NCCL_LIBRARY";

/// Tells this library from the real one, under whose name it may have been installed.
#[unsafe(no_mangle)]
pub static SYMGPU_NCCL: u8 = 1;

/// `None` for a job on one machine.
static VENDOR: LazyLock<Result<Option<Library>>> = LazyLock::new(|| {
    if !Job::from_env().is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
        return Ok(None);
    }
    let names = std::env::var_os(VARIABLE)
        .map_or(vec!["libnccl.so.2".into(), "librccl.so.1".into()], |path| vec![path]);
    // SAFETY: these names are the vendors' libraries, and the symbol is only looked up.
    let mut found = names.iter().filter_map(|name| unsafe {
        Library::new(name).ok().filter(|library| library.get::<*const u8>("SYMGPU_NCCL").is_err())
    });
    found.next().map(Some).ok_or_else(|| {
        Error::unsupported(format!(
            "the job spans several machines, which needs the real NCCL or RCCL; set {VARIABLE} to its path"
        ))
    })
});

/// The vendor's function, if the job is handed to it.
///
/// # Safety
///
/// `F` is the function's type.
pub unsafe fn function<F: Copy>(name: &str) -> Result<Option<F>> {
    let Some(library) = VENDOR.as_ref().map_err(Error::clone)? else { return Ok(None) };
    // SAFETY: the caller's promise, and the library is never unloaded.
    let found = unsafe { library.get::<F>(name) };
    found
        .map(|function| Some(*function))
        .map_err(|_| Error::unsupported(format!("the installed NCCL is too old for {name}")))
}
