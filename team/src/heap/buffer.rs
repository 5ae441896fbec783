//! Buffers of which every rank has a copy that the others can reach.

use std::marker::PhantomData;
use std::sync::Arc;

use symgpu_hal::extend::{Arguments, Held, SymmetricHandle};
use symgpu_hal::internal::{Allocation, Readable, SymmetricInternals, buffer_basics};
use symgpu_hal::raw::Address;
use symgpu_hal::{Argument, AsView, Error, Pod, Result, Symmetric, View};

use crate::heap::eviction::count_dropped_block;
use crate::heap::free_list::offset_of;
use crate::heap::membership::Membership;
use crate::heap::segment::Segment;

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
pub(crate) struct Block {
    pub segment: Arc<Segment>,
    pub membership: Held<Membership>,
    /// `None` for a buffer of no bytes.
    pub place: Option<u64>,
    pub align: usize,
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(place) = self.place {
            self.membership.retired.lock().push(place);
            count_dropped_block(&self.membership.health.control, place);
        }
    }
}

impl<T: Pod> SymmetricBuffer<T> {
    pub(crate) fn new(block: Block, len: usize) -> Self {
        let address = block.place.map_or(0, |place| block.segment.local() + offset_of(place));
        let (handle, platform) =
            (block.segment.handle(address), block.membership.health.control.platform.clone());
        let (device, bytes) = (block.segment.device, len * size_of::<T>());
        let native_atomics = block.segment.has_native_atomics();
        // SAFETY: the block keeps its segment mapped, and keeps its range from being handed out again.
        let allocation = unsafe {
            Allocation::symmetric(
                &platform,
                address,
                handle.peer_offsets,
                native_atomics,
                bytes,
                device,
                block,
            )
        };
        Self { allocation, len, handle, element: PhantomData }
    }

    /// The buffer as a kernel's `symgpu::Symmetric<T>`.
    pub fn symmetric(&self) -> Symmetric<'_, T> {
        Symmetric::new(self.view(), self.handle)
    }
}

/// One word of a symmetric buffer, for ranks to set, add to and wait for. A kernel gets it as a `Symmetric<u64>`.
#[derive(Clone, Copy, Debug)]
pub struct Signal<'a>(View<'a, u64>, SymmetricHandle);

impl SymmetricBuffer<u64> {
    /// The word at `index` as a signal. Allocate signals with [`Team::zeros`](crate::Team::zeros).
    #[inline]
    pub fn signal(&self, index: usize) -> Result<Signal<'_>> {
        let view = self.slice(index..=index).map_err(|_| {
            let cause = format!("there is no signal {index}: the buffer has {} words", self.len);
            Error::invalid(cause).during("SymmetricBuffer::signal")
        })?;
        Ok(Signal(view, SymmetricHandle { local: view.address(), ..self.handle }))
    }
}

impl Readable<u64> for Signal<'_> {}

impl AsView<u64> for Signal<'_> {
    #[inline]
    fn view(&self) -> View<'_, u64> {
        self.0
    }
}

impl Argument for Signal<'_> {
    #[inline]
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
        arguments.symmetric(self.1, self.0);
        Ok(())
    }
}

/// Where a range lies in a team's heap. See [`Team::locate`](crate::Team::locate).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Located {
    /// What a kernel needs to find every copy. Only touching the view keeps it valid.
    pub handle: SymmetricHandle,
    /// Equal on all ranks for the same place, and different for different places.
    pub id: u64,
    /// Its hardware multicast address, if it lies in such a buffer. Only `multimem` instructions may use it.
    pub multicast: Option<Address>,
}
