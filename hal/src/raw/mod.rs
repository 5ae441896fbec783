//! The traits that a backend implements. Programs use the safe API at the crate's root instead.
//!
//! # Rules for every method
//!
//! - **The safe layer validates.** A backend may assume that handles are live and its own, that ranges
//!   are in bounds, and that no length is zero.
//! - **Any thread may call**, and a call leaves that thread's state (its current context) as it was.
//! - **No call waits for queued work**, except those that say so. The safe layer waits by polling
//!   [`Events::query_event`] inside [`Host::wait`], which is how every wait gets a deadline.
//! - **A call never panics**, and one that fails leaves nothing behind.
//! - **A fault sticks.** Once a kernel has faulted, queries on its device return
//!   [`DeviceLost`](crate::ErrorKind::DeviceLost), and no queued work touches memory again.
//! - **An optional capability is a method with a default** that returns
//!   [`Unsupported`](crate::ErrorKind::Unsupported) with a reason.
//! - **The traits grow only by such methods.** So [`Direction`], [`Pattern`] and [`WordOp`] get no more variants.

mod backend;
mod dma;
mod events;
mod graphs;
mod handles;
mod heaps;
mod info;
mod inspector;
mod layer;
mod matmul;
mod memory;
mod modules;
mod multicast;
mod network;
mod streams;
mod topology;

pub use backend::*;
pub use dma::*;
pub use events::*;
pub use graphs::*;
pub use handles::*;
pub use heaps::*;
pub use info::*;
pub use inspector::*;
pub use layer::*;
pub use matmul::*;
pub use memory::*;
pub use modules::*;
pub use multicast::*;
pub use network::*;
pub use streams::*;
pub use symgpu_base::clock::Polling;
pub use symgpu_base::host::{Host, Role, SystemHost, Wait, WaitKind};
pub use topology::*;

fn lacks<T>(capability: &str) -> crate::Result<T> {
    Err(crate::Error::unsupported(format!("this backend has no {capability}")))
}
