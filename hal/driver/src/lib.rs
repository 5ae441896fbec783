//! What symgpu's CUDA and ROCm backends share for a C driver: loading it, calling it, and its companion libraries.
//!
//! AMD's hiprtc, hipBLASLt and RCCL have the C interfaces of NVIDIA's NVRTC, cuBLASLt and NCCL, so each pair is
//! wrapped here once. The symbol names, and the numbers that differ, come from the backend.
//!
//! This crate serves only symgpu's other crates, and may change in any release.

mod blaslt;
mod convert;
mod library;
mod nccl;
mod nvrtc;
mod owner;
mod status;

pub use blaslt::{MatmulDialect, MatmulLibrary};
pub use convert::{argument_pointers, c_string, milliseconds, terminated_image, text_of, written};
pub use library::{Library, load_once};
pub use nccl::{NetworkBackend, NetworkLibrary};
pub use nvrtc::{Compiler, CompilerSymbols};
pub use owner::{drop_owner, leak_owner};
pub use scopeguard::ScopeGuard;
pub use status::{describe_status, no_such_kernel, unavailable};

/// Takes back one step of a sequence when the guard drops. [`ScopeGuard::into_inner`] keeps the step.
///
/// An error of `step` is dropped, because the caller is already reporting an earlier one.
pub fn undo(step: impl FnOnce() -> symgpu_hal::Result<()>) -> ScopeGuard<(), impl FnOnce(())> {
    scopeguard::guard((), |()| drop(step()))
}
