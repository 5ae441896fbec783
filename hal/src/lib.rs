//! The backend traits of symgpu, and the safe API above them.
//!
//! Programs depend on the `symgpu` crate, which re-exports this API and chooses a backend. Backends
//! implement [`raw`]. Libraries that queue work of their own build on [`extend`].
//!
//! - **Lifetimes are automatic.** Memory outlives the queued work and the graphs that use it, whatever is
//!   dropped or forgotten, and no drop waits for a device or a peer.
//! - **Ordering is explicit.** Streams are ordered against each other by [`Event`]s.
//! - **Nothing hangs.** Every wait has a deadline.

mod device;
mod disk_cache;
mod error;
#[doc(hidden)]
pub mod internal;
mod interop;
mod kernel;
mod lifetime;
mod matmul;
mod memory;
pub mod raw;
mod stream;

pub use async_trait::async_trait;
pub use bytemuck::{Pod, Zeroable};
pub use device::*;
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use kernel::*;
pub use matmul::*;
pub use memory::*;
pub use raw::{DeviceInfo, Launch, Link, LinkKind, Priority, Source, Uuid};
pub use stream::*;

/// For libraries that queue work of their own, with [`Stream::submit`] or a custom [`Argument`].
pub mod extend {
    pub use crate::disk_cache::DiskCache;
    pub use crate::kernel::arguments::Arguments;
    pub use crate::lifetime::{ErrorState, Held, Serial, Usage};
    pub use crate::memory::symmetric::SymmetricHandle;
    pub use crate::memory::words::HostWords;
}
