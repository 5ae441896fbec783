//! Loads, stores and reductions on multicast buffers.
