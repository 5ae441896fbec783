//! Flaws in segments, in what passes between ranks, and in multicast and DMA engines.

use crate::flaw::*;

flaws! {
    /// Each pair's first mapping is right, or the team's test of peer access would move it to host memory.
    PeersMapAPrivateCopy(HashSet<(Ordinal, Ordinal)>) caught by "heap.1", "signal.1", "program.2" {
        unsafe fn map_segment(&self, segment: RawSegment, bytes: usize, device: Ordinal) -> Result<Address> {
            let is_right = segment.device == device || self.state.lock().insert((segment.device, device));
            let private = self.inner().create_segment(device, bytes, Sharing::Process)?;
            self.inner().map_segment(if is_right { segment } else { private }, bytes, device)
        }

        unsafe fn unmap_segment(&self, _: RawSegment, _: usize, _: Ordinal, _: Address) -> Result<()> {
            Ok(())
        }
    }

    SegmentsLeak caught by "heap.7" {
        unsafe fn release_segment(&self, _: RawSegment) -> Result<()> {
            Ok(())
        }
    }

    ZeroingIsLost caught by "heap.2" {
        unsafe fn fill(&self, on: RawStream, to: Address, pattern: Pattern, count: usize) -> Result<()> {
            if pattern == Pattern::U8(0) { Ok(()) } else { self.inner().fill(on, to, pattern, count) }
        }
    }

    /// Later work on the stream, a signal among it, does not wait for a copy within or between devices.
    PutsLagBehindTheirSignal caught by "signal.4" {
        unsafe fn copy(&self, on: RawStream, to: Address, from: Address, bytes: usize, way: Direction) -> Result<()> {
            if way != Direction::DeviceToDevice || self.inner().is_capturing(on)? {
                return self.inner().copy(on, to, from, bytes, way);
            }
            let late = beside(self.inner(), on)?;
            self.inner().wait_event(late, end_of(self.inner(), on)?)?;
            self.inner().copy(late, to, from, bytes, way)
        }
    }

    GatesAreOpen caught by "signal.7", "collective.6", "failure.1" {
        unsafe fn word_ops(&self, on: RawStream, ops: &[WordOp]) -> Result<()> {
            changed_ops(self.inner(), on, ops, |op| matches!(op, WordOp::Write(..)).then_some(op))
        }
    }

    /// Device 1 joins each group with memory that nobody else sees.
    MulticastMissesARank caught by "multicast.2", "multicast.3" {
        unsafe fn bind_multicast(&self, group: RawMulticast, segment: RawSegment, bytes: usize) -> Result<()> {
            let decoy = self.inner().create_segment(segment.device, bytes, Sharing::Process)?;
            self.inner().bind_multicast(group, if segment.device == 1 { decoy } else { segment }, bytes)
        }

        unsafe fn unbind_multicast(&self, _: RawMulticast, _: RawSegment, _: usize) -> Result<()> {
            Ok(())
        }
    }

    DmaSignalsBeforeItsData caught by "dma.4" {
        unsafe fn submit_dma(&self, engine: RawStream, descriptors: &[Descriptor]) -> Result<()> {
            descriptors.iter().try_for_each(|&descriptor| {
                let signals = matches!(descriptor, Descriptor::Signal { .. });
                self.inner().submit_dma(if signals { beside(self.inner(), engine)? } else { engine }, &[descriptor])
            })
        }
    }

    DmaDropsATail caught by "dma.2" {
        unsafe fn submit_dma(&self, engine: RawStream, descriptors: &[Descriptor]) -> Result<()> {
            let mut descriptors = descriptors.to_vec();
            for descriptor in &mut descriptors {
                if let Descriptor::Copy { bytes, .. } = descriptor {
                    *bytes = (*bytes & !3).max(1);
                }
            }
            self.inner().submit_dma(engine, &descriptors)
        }
    }

    /// Events and words that should follow the work of each device's latest engine follow nothing.
    FlushSkipsAQueue(HashMap<Ordinal, RawStream>) caught by "dma.5" {
        fn create_dma_engine(&self, device: Ordinal) -> Result<RawStream> {
            self.inner().create_dma_engine(device).inspect(|&engine| _ = self.state.lock().insert(device, engine))
        }

        unsafe fn record_event(&self, event: RawEvent, on: RawStream) -> Result<()> {
            let skipped = self.state.lock().get(&on.device) == Some(&on);
            self.inner().record_event(event, if skipped { beside(self.inner(), on)? } else { on })
        }
    }
}
