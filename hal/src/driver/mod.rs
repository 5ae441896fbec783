//! Helpers for backends that sit on a C driver: loading it, calling it, compiling for it, caching on disk.

mod cache;
mod compiler;
mod glue;
mod library;
mod network;

pub use cache::DiskCache;
pub use compiler::{Compiler, CompilerSymbols};
pub use glue::*;
pub use library::Library;
pub use network::{NetworkBackend, NetworkLibrary};

pub use crate::matmul::library::{MatmulDialect, MatmulLibrary};
