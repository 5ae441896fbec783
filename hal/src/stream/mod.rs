//! Streams and the work that goes on them.

pub(crate) mod alloc;
pub(crate) mod callback;
pub(crate) mod copy;
pub(crate) mod event;
pub(crate) mod future;
pub(crate) mod graph;
pub(crate) mod notifier;
pub(crate) mod peer_copy;
pub(crate) mod queue;
pub(crate) mod shared;
pub(crate) mod transfer;
