//! A rank's handle of its team: forming one, and the calls on it.

pub(crate) mod alloc;
pub(crate) mod extend;
pub(crate) mod form;
pub(crate) mod form_multinode;
pub(crate) mod handle;
pub(crate) mod initialise;
mod join;
pub(crate) mod join_through;
pub(crate) mod machines;
pub(crate) mod preload;
pub(crate) mod split;
pub(crate) mod stream_waits;
pub(crate) mod threads;
mod topology;
