//! Platforms and their devices.

mod card;
mod platform;

pub use card::Device;
pub use platform::{DEFAULT_TIMEOUT, Platform};
