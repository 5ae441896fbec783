//! Puts through DMA queues.
