//! Loading and launching kernels.

pub(crate) mod launch;
pub(crate) mod module;
