//! Helpers for backends that sit on a C driver: loading it, calling it, compiling for it, caching on disk.
//!
//! The vendors' compilers, multiply libraries and network engines each share one C interface, which is written
//! here once. The names, and the numbers that differ, come from the backend.

mod cache;
mod compiler;
mod convert;
mod library;
mod matmul;
mod network;
mod owner;
mod status;
mod undo;

pub use cache::DiskCache;
pub use compiler::{Compiler, CompilerSymbols};
pub use convert::{argument_pointers, c_string, milliseconds, terminated_image, text_of, written};
pub use library::{Library, load_once};
pub use matmul::{MatmulDialect, MatmulLibrary};
pub use network::{NetworkBackend, NetworkLibrary};
pub use owner::{drop_owner, leak_owner};
pub use status::{describe_status, no_such_kernel, unavailable};
pub use undo::Undo;
