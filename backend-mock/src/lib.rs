//! A simulated multi-GPU machine that finds races and deadlocks.
