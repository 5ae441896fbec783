//! How resources outlive the work that uses them, although no drop waits.
//!
//! What is dropped too early goes into the deferred-drop queue until its work is done. If giving it back to the driver
//! would wait for running kernels, it then goes into the deferred-free queue until none of them waits for a peer.

pub(crate) mod held;
pub(crate) mod release;
pub(crate) mod resource;

pub(crate) use held::Held;
pub(crate) use resource::{Place, Resource};
