//! DMA queues: copy engines move bytes between ranks while the multiprocessors compute.

pub(crate) mod engines;
pub(crate) mod proxy;
pub(crate) mod queue;
pub(crate) mod rings;
pub(crate) mod server;
pub(crate) mod table;
