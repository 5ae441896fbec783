//! The ways in which ranks find each other.

mod id;
mod table;

pub use id::TeamId;
pub(super) use table::Table;

/// Polled during a wait, which its error ends.
type Interrupt<'a> = &'a (dyn Fn() -> crate::Result<()> + Sync);
