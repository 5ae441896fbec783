//! Streams and the work that goes on them.

pub(crate) mod copy;
mod event;
mod graph;
mod queue;
mod transfer;

pub use event::Event;
pub use graph::Graph;
pub use queue::{Stream, StreamOptions};
