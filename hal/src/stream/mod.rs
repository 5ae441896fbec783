//! Streams and the work that goes on them.

mod callback;
pub(crate) mod copy;
mod crew;
mod event;
mod future;
mod graph;
mod lanes;
pub(crate) mod notifier;
mod peer_copy;
mod queue;
mod transfer;

pub use event::Event;
pub use future::Reached;
pub use graph::Graph;
pub use queue::{Stream, StreamOptions};
