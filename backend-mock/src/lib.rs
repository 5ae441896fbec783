//! A simulated multi-GPU machine that finds races and deadlocks.

mod race;

pub use race::{Access, AccessKind, AgentKind, Cause, KernelThread, Race};
