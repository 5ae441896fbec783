//! The kinds of buffer.

pub(crate) mod buffer;
pub(crate) mod pinned;
pub(crate) mod symmetric;
pub(crate) mod usage;
pub(crate) mod words;
pub(crate) mod workspace;
