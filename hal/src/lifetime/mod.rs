//! How memory outlives the work that uses it.
//!
//! Each stream numbers its work on a [`Timeline`], and each resource notes in [`Uses`] the last number that
//! used it on each stream. That costs no driver call. Only when somebody needs to know whether a number has
//! passed is an event recorded and queried. What is dropped too early waits in [`Cleanup`].

mod backlog;
mod cleanup;
mod doorbell;
mod fate;
mod foreign;
mod held;
mod recording;
mod serial;
mod timeline;
mod turnstile;
mod usage;
mod uses;

pub(crate) use cleanup::Cleanup;
pub use cleanup::{Reach, log_failure};
pub use doorbell::Doorbell;
pub use fate::ErrorState;
pub use held::Held;
pub(crate) use recording::{Recorded, Recording};
pub use serial::Serial;
pub use timeline::{Timeline, TimelineState};
pub(crate) use turnstile::Turnstile;
pub use usage::Usage;
pub(crate) use usage::{Place, Resource};
pub(crate) use uses::{UseLog, Uses};
