//! Helpers for backends that sit on a C driver: loading it, calling it, compiling for it, caching on disk.

mod cache;
mod compiler;
mod glue;
mod library;

pub use cache::DiskCache;
pub use compiler::{Compiler, CompilerSymbols};
pub use glue::{
    Undo, argument_pointers, c_string, drop_owner, leak_owner, terminated_image, text_of, unavailable,
    written,
};
pub use library::Library;
