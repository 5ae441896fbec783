//! Teams of ranks for symgpu: symmetric heaps, multicast and DMA queues.
//!
//! Programs depend on the `symgpu` crate, which re-exports this API. Libraries of kernels build on [`extend`].

// Each module imports only those above it.
mod os;

mod errors;

mod id;

mod member;

mod options;

mod bootstrap;

mod control;

mod shared_gpu;

mod failure;

mod heap;

mod multinode;

mod team;

mod multicast;

mod dma;

pub use bootstrap::custom::{Bootstrap, bootstrap_fn};
pub use bootstrap::environment::Job;
pub use dma::queue::DmaQueue;
pub use dma::table::{DmaMode, DmaOptions, DmaQueues};
pub use heap::allocator::HeapUsage;
pub use heap::buffer::{Signal, SymmetricBuffer};
pub use heap::collective::AllocOptions;
pub use id::TeamId;
pub use member::Member;
pub use multicast::buffer::{Multicast, MulticastBuffer, MulticastMode, MulticastOptions};
pub use multinode::transport::Transport;
pub use options::{Engine, MAX_RANKS, NodeTransport, TeamOptions};
pub use team::handle::Team;
pub use team::split::Grid;

/// For libraries of kernels, beside [`symgpu_hal::extend`]. `symgpu-kernels` is written on these two alone.
///
/// | To | Use |
/// |---|---|
/// | pass the team inside a struct of arguments | [`Team::handle`], [`Team::add_to`] |
/// | find the copies of a range | [`Team::locate`], [`Team::peer_address`] |
/// | check arguments | [`Team::require_rank`], [`Team::require_stream`] |
/// | wait where kernels must not spin | [`Team::flag_barrier`], [`Team::flag_post`], [`Team::flag_wait`] |
/// | reach other machines | [`Team::exchange`] |
/// | load kernels before any rank waits | [`Preload`](extend::Preload) |
pub mod extend {
    pub use crate::heap::buffer::Located;
    pub use crate::multinode::{Message, Signature};
    pub use crate::team::extend::TeamHandle;
    pub use crate::team::preload::Preload;
}

#[cfg(test)]
mod failing_syscalls;
