//! DMA queues: copy engines move bytes between ranks while the multiprocessors compute.

mod engines;
mod proxy;
mod queue;
mod server;
mod table;

pub use queue::DmaQueue;
pub use table::{DmaOptions, DmaQueues};
