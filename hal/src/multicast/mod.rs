//! Multicast buffers.
