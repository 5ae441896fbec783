//! Loading and launching kernels.

pub(crate) mod launch;
pub(crate) mod module;
mod system_atomics;
pub(crate) mod variables;
