//! Loading and launching kernels.

pub(crate) mod arguments;
mod launch;
mod module;

pub use arguments::{Argument, ByValue};
pub use module::{Kernel, Module};
