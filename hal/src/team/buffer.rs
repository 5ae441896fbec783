//! Buffers of which every rank has a copy that the others can reach.

use std::marker::PhantomData;
use std::sync::Arc;

use super::blocks::offset_of;
use super::handle::Presence;
use super::segment::{Segment, SymmetricHandle};
use crate::extend::Arguments;
use crate::lifetime::{Held, Place};
use crate::memory::allocation::Allocation;
use crate::memory::view::buffer_basics;
use crate::raw::Address;
use crate::{Argument, AsView, Error, Pod, Result, Team, View};

/// Elements in a team's symmetric heap. Streams use this rank's copy like any other buffer.
///
/// Dropping it never waits. Its memory is reused only after every rank has dropped it and finished its work on it.
/// As a kernel's argument it is a pointer to this rank's copy; [`symmetric`](Self::symmetric) reaches all copies.
///
/// ```
/// # symgpu_mock::Mock::new().ranks(2).run(|team| {
/// let stream = team.device().stream()?;
/// let mut values = team.alloc::<u32>(2)?;
/// stream.write(&mut values, &[1, 2])?;
/// team.realloc(&stream, &mut values, 3)?;
/// assert_eq!(stream.download(&values)?, [1, 2, 0]);
/// # Ok(()) }).unwrap();
/// ```
pub struct SymmetricBuffer<T> {
    allocation: Arc<Allocation>,
    len: usize,
    handle: SymmetricHandle,
    element: PhantomData<T>,
}

buffer_basics!(SymmetricBuffer);

/// What a symmetric buffer owns. It is dropped when this rank's work on the buffer is done.
pub(super) struct Block {
    pub segment: Arc<Segment>,
    pub presence: Held<Presence>,
    /// `None` for a buffer of no bytes.
    pub place: Option<u64>,
    pub align: usize,
}

impl Drop for Block {
    fn drop(&mut self) {
        self.presence.retired.lock().extend(self.place);
    }
}

impl<T: Pod> SymmetricBuffer<T> {
    pub(super) fn new(block: Block, len: usize) -> Self {
        let address = block.place.map_or(0, |place| block.segment.local() + offset_of(place));
        let (handle, platform) =
            (block.segment.handle(address), block.presence.health.control.platform.clone());
        let place = Place::Device(block.segment.backing().raw.device);
        // SAFETY: the block keeps its segment mapped, and keeps its range from being handed out again.
        let allocation = unsafe { Allocation::owned(&platform, address, len * size_of::<T>(), place, block) };
        Self { allocation, len, handle, element: PhantomData }
    }

    /// The buffer as a kernel's `symgpu::Symmetric<T>`.
    pub fn symmetric(&self) -> Symmetric<'_, T> {
        Symmetric { view: self.view(), handle: self.handle }
    }
}

/// One word of a symmetric buffer, for ranks to set, add to and wait for. A kernel gets it as a `Symmetric<u64>`.
#[derive(Clone, Copy, Debug)]
pub struct Signal<'a>(Symmetric<'a, u64>);

impl SymmetricBuffer<u64> {
    /// The word at `index` as a signal. Allocate signals with [`Team::zeros`].
    #[inline]
    pub fn signal(&self, index: usize) -> Result<Signal<'_>> {
        let view = self.slice(index..=index).map_err(|_| {
            let cause = format!("there is no signal {index}: the buffer has {} words", self.len);
            Error::invalid(cause).during("SymmetricBuffer::signal")
        })?;
        Ok(Signal(Symmetric { view, handle: SymmetricHandle { local: view.address(), ..self.handle } }))
    }
}

impl crate::memory::view::Readable<u64> for Signal<'_> {}

impl AsView<u64> for Signal<'_> {
    #[inline]
    fn view(&self) -> View<'_, u64> {
        self.0.view
    }
}

impl Argument for Signal<'_> {
    #[inline]
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
        self.0.append_to(arguments)
    }
}

/// A range of a symmetric buffer as a kernel's `symgpu::Symmetric<T>`, which finds every rank's copy.
#[derive(Clone, Copy)]
pub struct Symmetric<'a, T> {
    view: View<'a, T>,
    handle: SymmetricHandle,
}

impl<'a, T: Pod> View<'a, T> {
    /// The range as a kernel's `symgpu::Symmetric<T>`. It must be part of a [`SymmetricBuffer`].
    pub fn symmetric(self) -> Result<Symmetric<'a, T>> {
        let block = self.allocation().owner::<Block>().ok_or_else(|| not_symmetric().during("symmetric"))?;
        Ok(Symmetric { view: self, handle: block.segment.handle(self.address()) })
    }
}

impl<T: Pod> Argument for Symmetric<'_, T> {
    #[inline]
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
        arguments.value(self.handle).usage().touch(self.view);
        Ok(())
    }
}

impl<T: Pod> std::fmt::Debug for Symmetric<'_, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Symmetric").field(&self.view).finish()
    }
}

/// The segment that holds `view`, if it is symmetric.
pub(crate) fn segment_of<'a, T: Pod>(view: View<'a, T>) -> Option<&'a Arc<Segment>> {
    view.allocation().owner::<Block>().map(|block| &block.segment)
}

/// Where a range lies in a team's heap. See [`Team::locate`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Located {
    /// What a kernel needs to find every copy. Only touching the view keeps it valid.
    pub handle: SymmetricHandle,
    /// Equal on all ranks for the same place, and different for different places.
    pub id: u64,
}

fn not_symmetric() -> Error {
    Error::invalid("the buffer is not symmetric; allocate it with Team::alloc")
}

impl Team {
    /// Where `view` lies, if it is in this team's heap.
    #[inline]
    #[doc(hidden)]
    pub fn locate<T: Pod>(&self, view: View<'_, T>) -> Option<Located> {
        let block = view.allocation().owner::<Block>().filter(|block| self.owns(block))?;
        let id = block.place.map_or(0, |place| place + (view.address() - view.allocation().address));
        Some(Located { handle: block.segment.handle(view.address()), id })
    }

    /// Where this rank's streams and kernels see `peer`'s copy of `view`. Only touching `view` keeps it valid.
    #[inline]
    pub fn peer_address<T: Pod>(&self, view: View<'_, T>, peer: usize) -> Result<Address> {
        let peer = self.node_rank(peer)?;
        let segment = &self.own_block(view)?.segment;
        Ok(view.address().wrapping_sub(segment.local()).wrapping_add(segment.address_on(peer)))
    }

    #[inline]
    pub(super) fn own_block<'a, T: Pod>(&self, view: View<'a, T>) -> Result<&'a Block> {
        match view.allocation().owner::<Block>() {
            Some(block) if self.owns(block) => Ok(block),
            Some(_) => Err(Error::invalid(
                "the buffer is in the heap of another team or rank; use it with the team that allocated it",
            )),
            None => Err(not_symmetric()),
        }
    }

    #[inline]
    fn owns(&self, block: &Block) -> bool {
        std::ptr::eq::<Presence>(&*block.presence, &*self.0.presence)
    }
}
