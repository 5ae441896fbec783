//! Teams of ranks, and their symmetric heaps.
//!
//! The hosts of a team share a [`control`] block, in which they reach [`agreement`]s and keep its [`health`].
//! Sockets serve only to [`join`], to pass descriptors, and to let the [`watchdog`] notice a death.

pub(crate) mod agreement;
mod blocks;
pub(crate) mod buffer;
pub(crate) mod card;
mod control;
mod form;
mod gates;
pub(crate) mod handle;
mod health;
pub(crate) mod heap;
mod join;
pub(crate) mod ledger;
mod member;
mod mesh;
mod options;
mod preload;
mod registry;
pub(crate) mod segment;
mod socket;
mod split;
mod threads;
mod watchdog;

pub use buffer::{Located, Signal, Symmetric, SymmetricBuffer};
pub use card::Reservation;
pub use handle::{Team, TeamHandle};
pub use heap::AllocOptions;
pub use join::{Bootstrap, Job, TeamId, bootstrap_fn};
pub use ledger::HeapUsage;
pub use member::Member;
pub use options::TeamOptions;
pub use preload::Preload;
pub use segment::SymmetricHandle;
pub use split::Grid;

/// The most ranks of a team on one machine.
pub const MAX_RANKS: usize = 64;
