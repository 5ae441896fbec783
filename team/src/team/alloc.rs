//! Allocating in a team's symmetric heap.

use symgpu_hal::raw::Address;
use symgpu_hal::{Pod, Result, Stream, View};

use crate::heap::allocator::HeapUsage;
use crate::heap::buffer::SymmetricBuffer;
use crate::heap::collective::AllocOptions;
use crate::team::handle::Team;

impl Team {
    /// Allocates `len` elements with unspecified values on every rank. Collective.
    ///
    /// If the ranks disagree or one is out of memory, all get the same error and the team stays usable.
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<SymmetricBuffer<T>> {
        self.alloc_with(len, AllocOptions::new())
    }

    /// As [`alloc`](Self::alloc), and returns when every rank's copy is zero.
    #[track_caller]
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<SymmetricBuffer<T>> {
        self.alloc_with(len, AllocOptions::new().zeroed(true))
    }

    /// As [`alloc`](Self::alloc), with options.
    #[track_caller]
    pub fn alloc_with<T: Pod>(&self, len: usize, options: AllocOptions) -> Result<SymmetricBuffer<T>> {
        self.collective("Team::alloc", |call| self.0.heap.alloc(call, len, options, None))
    }

    /// Gives `buffer` a new length, and keeps its contents and its alignment. New elements are zero. Collective.
    ///
    /// It waits for every rank's `stream`, so the contents include the puts queued there. Graphs go on using the
    /// old memory. After an error, `buffer` is as it was.
    #[track_caller]
    pub fn realloc<T: Pod>(
        &self,
        stream: &Stream,
        buffer: &mut SymmetricBuffer<T>,
        len: usize,
    ) -> Result<()> {
        self.collective("Team::realloc", |call| {
            self.0.heap.realloc(call, self.require_stream(stream).map(|()| stream), buffer, len)
        })
    }

    /// Gives the segments that hold no buffer back to the driver, and returns their size in bytes. Collective.
    #[track_caller]
    pub fn trim(&self) -> Result<usize> {
        self.collective("Team::trim", |call| self.0.heap.trim(call))
    }

    /// How large the heap is, and how much of it is in use.
    pub fn heap_usage(&self) -> HeapUsage {
        self.0.heap.allocator.lock().usage
    }

    /// Where this rank's streams and kernels see `peer`'s copy of `view`. Only touching `view` keeps it valid.
    #[inline]
    pub fn peer_address<T: Pod>(&self, view: View<'_, T>, peer: usize) -> Result<Address> {
        let peer = self.node_rank(peer)?;
        let segment = &self.0.heap.own_block(view)?.segment;
        Ok(view.address().wrapping_sub(segment.local()).wrapping_add(segment.address_on(peer)))
    }
}
