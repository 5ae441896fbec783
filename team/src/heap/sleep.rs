//! Giving a heap's physical memory back, and taking it again at the same addresses.
//!
//! The contents wait in host memory, so the flags and counts of communicators are as they were. Multicast segments,
//! registered buffers and the team's own barriers keep their memory.

use std::sync::Arc;

use symgpu_hal::extend::ErrorState;
use symgpu_hal::internal::{Allocation, Asleep, PlatformInternals, ViewInternals, ViewMutInternals};
use symgpu_hal::raw::Address;
use symgpu_hal::{Error, ErrorKind, Result, View, ViewMut};

use crate::control::agreement::Call;
use crate::heap::collective::{Heap, TRIM_TIMEOUT};
use crate::heap::free_list::segment_of;
use crate::heap::segment::Segment;

/// The contents of each block, by its place.
pub(crate) type Saved = Vec<(u64, Vec<u8>)>;

impl Heap {
    /// Returns the bytes that this rank gave back.
    pub fn sleep(&self, call: &Call<'_>) -> Result<usize> {
        let _in_call = self.allocator.enter_call();
        let health = &self.membership.health;
        self.platform().collect();
        call.agree(self.require_no_dma_proxy().and_then(|()| health.require_awake()))?;
        self.set_asleep(true);
        let saved = self.prepare(call).inspect_err(|_| self.set_asleep(false))?;
        let (node, segments) = (call.on_node(), self.detachable_segments());
        // Some mappings may be gone after an error, so the heap is then of no more use.
        call.conclude(self.release(&node, &segments)).map_err(|error| health.fail(error))?;
        let (trimmed, saved) = saved;
        *self.saved.lock() = saved;
        Ok(trimmed + segments.iter().map(|segment| segment.bytes()).sum::<usize>())
    }

    pub fn wake(&self, call: &Call<'_>) -> Result<()> {
        let _in_call = self.allocator.enter_call();
        let health = &self.membership.health;
        if health.require_awake().is_ok() {
            return call.agree(Err(Error::new(ErrorKind::InvalidState, "the team is not asleep")));
        }
        // Buffers that were dropped meanwhile need no memory.
        call.conclude(
            self.exchange_retired(call).and_then(|()| self.release_free_segments(&call.on_node())),
        )?;
        let (node, segments) = (call.on_node(), self.detachable_segments());
        let attached = segments.iter().try_for_each(|segment| self.factory.attach(&node, segment));
        if let Err(error) = call.conclude(attached.and_then(|()| node.agree(self.restore()))) {
            // It stays asleep, and can be woken again.
            self.release(&node, &segments).map_err(|error| health.fail(error))?;
            return Err(error);
        }
        self.saved.lock().clear();
        self.set_asleep(false);
        Ok(())
    }

    /// A kernel's DMA put can be carried out after the kernel has ended, and no stream shows that it is pending.
    fn require_no_dma_proxy(&self) -> Result<()> {
        if Arc::strong_count(&self.membership.dma_proxies) == 1 {
            return Ok(());
        }
        let cause =
            "the team has DMA queues for kernels; drop them, and the communicators that use them, first";
        Err(Error::new(ErrorKind::InvalidState, cause))
    }

    fn set_asleep(&self, is_asleep: bool) {
        self.membership.health.set_asleep(is_asleep);
        for segment in self.segments() {
            *segment.asleep.lock() =
                is_asleep.then(|| Asleep::new(self.platform(), segment.handle(0).peer_offsets));
        }
    }

    fn segments(&self) -> Vec<Arc<Segment>> {
        self.allocator.lock().slots.iter().filter_map(|slot| slot.segment.clone()).collect()
    }

    fn detachable_segments(&self) -> Vec<Arc<Segment>> {
        self.segments().into_iter().filter(|segment| !segment.detachable_mappings().is_empty()).collect()
    }

    /// Waits for all ranks' work, trims the heap and saves the rest. Nothing is lost if it fails.
    fn prepare(&self, call: &Call<'_>) -> Result<(usize, Saved)> {
        let (backend, device) = (self.platform().backend(), self.factory.service.device().ordinal());
        let health = &self.membership.health;
        call.agree(
            backend
                .check_detach(device)
                .and_then(|()| Asleep::await_queued_work(self.platform(), health.timeout() / 2)),
        )?;
        let trimmed = call.conclude(
            self.exchange_retired(call).and_then(|()| self.release_free_segments(&call.on_node())),
        )?;
        let save = |(place, block): (u64, Arc<Allocation>)| {
            // Bytes that nothing has written are saved too, which is no error of the program's.
            self.platform().inspect(|inspector| inspector.host_write(block.address, block.bytes));
            Ok((place, self.factory.service.download(&View::<u8>::new(&block, block.bytes))?))
        };
        Ok((trimmed, call.agree(self.blocks().into_iter().map(save).collect())?))
    }

    fn restore(&self) -> Result<()> {
        let (saved, stream) = (self.saved.lock().split_off(0), &self.factory.service);
        let restored = self.blocks().into_iter().try_for_each(|(place, block)| {
            self.platform().inspect(|inspector| inspector.claim(block.address, block.bytes, None));
            let Ok(index) = saved.binary_search_by_key(&place, |(place, _)| *place) else { return Ok(()) };
            stream.write(&mut ViewMut::new(View::<u8>::new(&block, block.bytes)), &saved[index].1)
        });
        *self.saved.lock() = saved;
        restored.and(self.factory.finish(stream))
    }

    /// This rank's copy of each live block that sleeps, in the order of their places. Work on these is not refused.
    fn blocks(&self) -> Vec<(u64, Arc<Allocation>)> {
        let allocator = self.allocator.lock();
        let block = |(place, address, bytes): (u64, Address, usize)| {
            let segment = allocator.slots[segment_of(place)].segment.clone();
            let segment = segment.filter(|segment| !segment.detachable_mappings().is_empty())?;
            // SAFETY: the allocation keeps the segment, and is used only while that has its memory.
            Some((place, unsafe {
                Allocation::symmetric(self.platform(), address, 0, true, bytes, segment.device, segment)
            }))
        };
        allocator.live_blocks().filter_map(block).collect()
    }

    /// Unmaps the segments on all ranks, which frees their memory.
    fn release(&self, node: &Call<'_>, segments: &[Arc<Segment>]) -> Result<()> {
        let mappings = || segments.iter().flat_map(|segment| segment.detachable_mappings());
        node.agree(mappings().try_for_each(|mapping| mapping.detach()))?;
        self.platform().await_frees(TRIM_TIMEOUT);
        node.agree(Ok(()))
    }
}
