//! The error type of symgpu, and the host-side support that calls no GPU: clock, threads, locks and disk cache.
//!
//! `symgpu-hal` re-exports what programs and backends need. The rest may change in any release.

pub mod clock;
pub mod deferred;
pub mod disk_cache;
pub mod error;
pub mod exit;
pub mod host;
pub mod lock;
pub mod spin_lock;
pub mod staging_threads;
