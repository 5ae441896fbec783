//! Buffers, views and the allocator behind them.

pub(crate) mod allocation;
mod buffer;
mod lock;
mod pinned;
mod policy;
pub(crate) mod pool;
pub(crate) mod symmetric;
pub(crate) mod view;
pub(crate) mod words;
mod workspace;

pub use buffer::Buffer;
pub use pinned::Pinned;
pub use policy::{NoGrowth, Uncached};
pub use pool::MemoryUsage;
pub use symmetric::Symmetric;
pub use view::{AsView, AsViewMut, View, ViewMut};
pub use workspace::Workspace;
