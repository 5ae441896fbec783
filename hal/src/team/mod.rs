//! Teams of ranks, and their symmetric heaps.
//!
//! The hosts of a team share a [`control`] block, in which they reach [`agreement`]s and keep its [`health`].
//! Sockets serve only to [`join`], to pass descriptors, and to let the [`watchdog`] notice a death.

pub(crate) mod agreement;
mod anchor;
mod blocks;
pub(crate) mod buffer;
mod card;
mod control;
mod form;
mod gates;
mod handle;
mod health;
pub(crate) mod heap;
mod join;
mod ledger;
mod member;
mod mesh;
mod options;
mod preload;
mod registry;
pub(crate) mod segment;
mod socket;
mod span;
mod split;
mod threads;
mod watchdog;

pub(crate) use anchor::Anchor;
pub use buffer::{Signal, Symmetric, SymmetricBuffer};
pub use handle::Team;
pub use heap::AllocOptions;
pub use join::{Bootstrap, Job, TeamId, bootstrap_fn};
pub use ledger::HeapUsage;
pub use member::Member;
pub use options::TeamOptions;
pub use span::{Engine, Transport};
pub use split::Grid;

pub(crate) mod for_libraries {
    pub use super::buffer::Located;
    pub use super::card::Reservation;
    pub use super::handle::TeamHandle;
    pub use super::preload::Preload;
    pub use super::segment::SymmetricHandle;
    pub use super::span::{Message, Signature};
}

/// The most ranks of a team on one machine.
pub const MAX_RANKS: usize = 64;
