//! Flaws in segments, multicast and DMA engines.

use crate::flaw::*;

flaws! {
    PeersMapAPrivateCopy caught by "program.2" {
        unsafe fn map_segment(&self, segment: RawSegment, bytes: usize, device: Ordinal) -> Result<Address> {
            let private = self.inner().create_segment(device, bytes, Sharing::Process)?;
            self.inner().map_segment(if segment.device == device { segment } else { private }, bytes, device)
        }

        unsafe fn unmap_segment(&self, _: RawSegment, _: usize, _: Ordinal, _: Address) -> Result<()> {
            Ok(())
        }
    }
}
