//! DMA queues.
