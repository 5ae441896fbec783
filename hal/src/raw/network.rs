//! Collectives between machines, an optional capability.

/// The vendor's engine for collectives between machines. Every method is optional.
pub trait Network {}
