//! Declaring a broken backend, and running cases on one.

pub use std::collections::{HashMap, HashSet};
pub use std::sync::Arc;
pub use std::time::Duration;

pub use parking_lot::Mutex;
use symgpu_conformance::{Job, Setup, Target};
pub use symgpu_hal::raw::{
    Address, Backend, Descriptor, Direction, Host, KernelInfo, Layer, Layered, Ordinal, Pattern,
    RawArguments, RawEvent, RawGraph, RawKernel, RawModule, RawMulticast, RawPinned, RawSegment, RawStream,
    Role, Sharing, Wait, WordOp,
};
pub use symgpu_hal::{DeviceInfo, Error, ErrorKind, Launch, Platform, Priority, Result};

#[derive(Clone, Copy)]
pub struct Flaw {
    pub name: &'static str,
    /// Filters, each of which chooses at least one case that must fail.
    pub caught_by: &'static [&'static str],
    pub wrap: fn(Platform) -> Arc<dyn Backend>,
}

/// Declares layers and lists them in `FLAWS`. In a method, `self.state` is a mutex round the type in brackets.
macro_rules! flaws {
    ($($(#[$doc:meta])* $name:ident $(($state:ty))? caught by $($rule:literal),+ { $($methods:tt)* })*) => {
        $(
            $(#[$doc])*
            struct $name {
                inner: Platform,
                $(state: Mutex<$state>,)?
            }

            // SAFETY: the contract is broken on purpose, over simulated memory and in a worker process.
            #[allow(unsafe_op_in_unsafe_fn, reason = "each method passes its caller's promise on")]
            unsafe impl Layer for $name {
                fn inner(&self) -> &dyn Backend {
                    self.inner.backend()
                }

                $($methods)*
            }
        )*

        pub const FLAWS: &[Flaw] = &[$(Flaw {
            name: stringify!($name),
            caught_by: &[$($rule),+],
            wrap: |inner| Arc::new(Layered($name { inner, $(state: Mutex::<$state>::default(),)? })),
        }),*];
    };
}

mod sound {
    use super::*;

    flaws! { Sound caught by "nothing" {} }
}

impl Flaw {
    pub const NONE: Self = sound::FLAWS[0];
}

impl Target for Flaw {
    fn run(&self, setup: &Setup, job: Job) -> Result<()> {
        // A deadlock report would be the checker's work too.
        let mut setup = setup.clone();
        (setup.checks, setup.expects_timeouts) = (false, true);
        let wrap = self.wrap;
        let layered = move |platform: &Platform| job(&Platform::new(wrap(platform.clone())));
        symgpu_conformance::OnMock::new().run(&setup, Arc::new(layered))
    }
}

/// A new stream on the same device, which nothing orders against `stream`.
pub fn beside(backend: &dyn Backend, stream: RawStream) -> Result<RawStream> {
    backend.create_stream(stream.device, Priority::Normal)
}

/// A new event at the end of `stream`.
///
/// # Safety
///
/// The stream is live.
pub unsafe fn end_of(backend: &dyn Backend, stream: RawStream) -> Result<RawEvent> {
    let event = backend.create_event(stream.device, false)?;
    // SAFETY: the event is new, and the stream is live.
    unsafe { backend.record_event(event, stream) }.map(|()| event)
}

/// Queues `ops`, each changed by `change`.
///
/// # Safety
///
/// As for `word_ops`.
pub unsafe fn changed_ops(
    backend: &dyn Backend,
    stream: RawStream,
    ops: &[WordOp],
    change: impl Fn(WordOp) -> Option<WordOp>,
) -> Result<()> {
    match &ops.iter().copied().filter_map(change).collect::<Vec<_>>()[..] {
        [] => Ok(()),
        // SAFETY: the caller's promise.
        ops => unsafe { backend.word_ops(stream, ops) },
    }
}
