//! The buffer, its mode, and the form that kernels take.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use symgpu_hal::extend::{Arguments, SymmetricHandle};
use symgpu_hal::internal::{Allocation, ViewInternals, buffer_basics, not_symmetric, size_in_bytes};
use symgpu_hal::raw::Address;
use symgpu_hal::{Argument, AsView, Result, View};

use crate::control::agreement::Call;
use crate::errors::require_equal;
use crate::heap::collective::{AllocOptions, Arena};
use crate::multicast::group::Hardware;
use crate::team::handle::Team;

/// How a multicast buffer reaches its copies. It is the same on all ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MulticastMode {
    /// The switch broadcasts and reduces, for the types and operations that it knows.
    Hardware,
    /// Kernels visit each copy through peer pointers.
    #[non_exhaustive]
    Emulated {
        /// Why the hardware is not used.
        reason: String,
    },
}

/// How to allocate a multicast buffer. All ranks pass the same options.
#[derive(Clone, Copy, Debug, Default)]
pub struct MulticastOptions {
    choice: Choice,
    recommended_granularity: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Choice {
    #[default]
    Either,
    Hardware,
    Emulated,
}

impl MulticastOptions {
    /// Hardware where it can be set up, and emulation elsewhere.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fails with the reason instead of falling back to emulation.
    #[must_use]
    pub fn require_hardware(self) -> Self {
        Self { choice: Choice::Hardware, ..self }
    }

    /// Never uses the hardware, so that load-reduce always sums in rank order.
    #[must_use]
    pub fn emulated(self) -> Self {
        Self { choice: Choice::Emulated, ..self }
    }

    /// Grows the heap in the steps at which the switch is fastest, which can be hundreds of MiB, and not in the smallest.
    #[must_use]
    pub fn recommended_granularity(self) -> Self {
        Self { recommended_granularity: true, ..self }
    }
}

/// A symmetric buffer whose copies can be stored to, reduced into and load-reduced all at once.
///
/// As a view or a kernel's argument it is this rank's copy, and part of the team's heap like any
/// [`SymmetricBuffer`](crate::SymmetricBuffer). [`multicast`](Self::multicast) stands for all copies.
pub struct MulticastBuffer<T> {
    allocation: Arc<Allocation>,
    len: usize,
    handle: Handle,
    mode: MulticastMode,
    element: PhantomData<T>,
}

buffer_basics!(MulticastBuffer);

/// `symgpu::Multicast<T>` of the device header.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Handle {
    copies: SymmetricHandle,
    /// Zero where it is emulated.
    group: Address,
    ranks: u64,
}

impl<T: Pod> MulticastBuffer<T> {
    /// Allocates `len` zeroed elements on every rank. Collective.
    ///
    /// Programs call `team.alloc_multicast`, which also loads the kernels behind the operations on a stream.
    #[track_caller]
    pub fn new(team: &Team, len: usize, options: MulticastOptions) -> Result<Self> {
        team.collective("Team::alloc_multicast", |call| {
            team.require_one_machine()?;
            let request = format!("{len} of {} ({:?})", std::any::type_name::<T>(), options.choice);
            let requests = call.gather(size_in_bytes::<T>(len).map(|_| request))?;
            require_equal("the request", requests.iter(), "ask for the same length, type and options")?;
            let in_hardware = || {
                let arena = Hardware::probe(team, call, options.recommended_granularity)?;
                Self::allocate(team, call, len, Some(&arena), MulticastMode::Hardware)
            };
            let reason = match options.choice {
                Choice::Emulated => "the caller asked for it".to_owned(),
                Choice::Hardware => return in_hardware(),
                Choice::Either => match in_hardware() {
                    Ok(buffer) => return Ok(buffer),
                    Err(error) => error.cause().to_owned(),
                },
            };
            tracing::debug!(reason, "multicast is emulated");
            Self::allocate(team, call, len, None, MulticastMode::Emulated { reason })
        })
    }

    fn allocate(
        team: &Team,
        call: &Call<'_>,
        len: usize,
        arena: Option<&dyn Arena>,
        mode: MulticastMode,
    ) -> Result<Self> {
        // Whole words, as a reduction into a narrow element swaps the word around it.
        let words = (len * size_of::<T>()).div_ceil(4);
        let buffer = team.0.heap.alloc::<u32>(call, words, AllocOptions::new().zeroed(true), arena)?;
        let copies = team.locate(buffer.view()).ok_or_else(not_symmetric)?;
        let handle =
            Handle { copies: copies.handle, group: copies.multicast.unwrap_or(0), ranks: team.size() as u64 };
        Ok(Self { allocation: buffer.view().allocation().clone(), len, handle, mode, element: PhantomData })
    }

    /// Whether the hardware is used, and why not.
    pub fn mode(&self) -> &MulticastMode {
        &self.mode
    }

    /// All copies at once, for the operations on a stream or as a kernel's `symgpu::Multicast<T>`.
    pub fn multicast(&self) -> Multicast<'_, T> {
        Multicast { view: self.view(), handle: self.handle }
    }
}

/// A range of a [`MulticastBuffer`], in every rank's copy.
#[derive(Clone, Copy)]
pub struct Multicast<'a, T> {
    view: View<'a, T>,
    handle: Handle,
}

impl<'a, T: Pod> Multicast<'a, T> {
    /// A part of it.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (view, mut handle) = (self.view.slice(range)?, self.handle);
        let offset = view.address() - self.view.address();
        handle.copies.local += offset;
        handle.group += if self.is_hardware() { offset } else { 0 };
        Ok(Self { view, handle })
    }

    /// This rank's copy.
    pub fn local(&self) -> View<'a, T> {
        self.view
    }

    /// Whether it has a hardware multicast address.
    pub fn is_hardware(&self) -> bool {
        self.handle.group != 0
    }
}

impl<T: Pod> Argument for Multicast<'_, T> {
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
        arguments.symmetric(self.handle, self.view);
        Ok(())
    }
}

impl<T: Pod> fmt::Debug for Multicast<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Multicast").field(&self.view).finish()
    }
}

impl fmt::Display for MulticastMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hardware => f.write_str("hardware"),
            Self::Emulated { reason } => write!(f, "emulated ({reason})"),
        }
    }
}
