//! `symgpu run --nccl`: starting a program that was written for NCCL on symgpu's library.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::failure::Failure;

const LIBRARY: &str = "libsymgpu_nccl.so";

/// The library, which lies beside this program.
pub fn library() -> Result<PathBuf, Failure> {
    let program = std::env::current_exe()
        .map_err(|error| Failure::Run(format!("cannot find this program: {error}")))?;
    let path = program.with_file_name(LIBRARY);
    if !path.is_file() {
        return Err(Failure::Run(format!(
            "{} is missing, as `cargo install` installs no libraries; install symgpu's wheel, or run \
             `cargo build --release --workspace` in a checkout and use target/release/symgpu",
            path.display()
        )));
    }
    // The loader splits its list at these, and would go on without the library.
    if path.to_string_lossy().contains([' ', ':']) {
        return Err(Failure::Run(format!(
            "{} cannot be preloaded; move it to a path without spaces or colons",
            path.display()
        )));
    }
    Ok(path)
}

/// Preloads the library, and sets the variables that `torch.distributed` reads.
pub fn prepare(command: &mut Command, library: &Path, rank: usize, size: usize) {
    let mut preload = OsString::from(library);
    preload.extend(std::env::var_os("LD_PRELOAD").into_iter().flat_map(|others| [":".into(), others]));
    command.env("LD_PRELOAD", preload);
    let places = [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", size), ("LOCAL_WORLD_SIZE", size)];
    command.envs(places.map(|(name, value)| (name, value.to_string())));
    let defaults = [
        ("MASTER_ADDR", "127.0.0.1".into()),
        ("MASTER_PORT", "29500".into()),
        ("VLLM_NCCL_SO_PATH", library.into()),
    ];
    command.envs(defaults.map(|(name, value)| (name, std::env::var_os(name).unwrap_or(value))));
}
