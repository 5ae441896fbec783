//! Platforms and their devices.

mod card;
pub(crate) mod exit;
mod platform;

pub use card::Device;
pub use platform::{DEFAULT_TIMEOUT, Platform};
