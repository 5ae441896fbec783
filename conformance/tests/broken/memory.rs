//! Flaws in allocation, copies and fills.

use std::ptr::NonNull;

use crate::flaw::*;

flaws! {
    Misaligned caught by "memory.1" {
        fn allocate(&self, device: Ordinal, bytes: usize) -> Result<Address> {
            Ok(self.inner().allocate(device, bytes + 16)? + 16)
        }

        unsafe fn free(&self, device: Ordinal, address: Address) -> Result<()> {
            self.inner().free(device, address - 16)
        }
    }

    AllocationsOverlap(HashMap<usize, Address>) caught by "memory.1" {
        fn allocate(&self, device: Ordinal, bytes: usize) -> Result<Address> {
            let address = self.inner().allocate(device, bytes)?;
            Ok(*self.state.lock().entry(bytes).or_insert(address))
        }

        unsafe fn free(&self, _: Ordinal, _: Address) -> Result<()> {
            Ok(())
        }
    }

    ExhaustionHasTheWrongKind caught by "memory.2" {
        fn allocate(&self, device: Ordinal, bytes: usize) -> Result<Address> {
            self.inner().allocate(device, bytes).map_err(|error| Error::new(ErrorKind::Driver, error.cause()))
        }
    }

    ExhaustionSticks(Option<Error>) caught by "memory.2" {
        fn allocate(&self, device: Ordinal, bytes: usize) -> Result<Address> {
            let stuck = self.state.lock().clone();
            stuck.map_or_else(|| self.inner().allocate(device, bytes), Err)
                .inspect_err(|error| *self.state.lock() = Some(error.clone()))
        }
    }

    FreeLeaks caught by "memory.3" {
        unsafe fn free(&self, _: Ordinal, _: Address) -> Result<()> {
            Ok(())
        }
    }

    CopyDropsItsTail caught by "memory.4", "memory.5" {
        unsafe fn copy(&self, on: RawStream, to: Address, from: Address, bytes: usize, way: Direction) -> Result<()> {
            self.inner().copy(on, to, from, if bytes > 4096 { bytes & !3 } else { bytes }, way)
        }
    }

    CopyRoundsUp caught by "memory.4" {
        unsafe fn copy(&self, on: RawStream, to: Address, from: Address, bytes: usize, way: Direction) -> Result<()> {
            let bytes = if way == Direction::DeviceToDevice { bytes.next_multiple_of(4) } else { bytes };
            self.inner().copy(on, to, from, bytes, way)
        }
    }

    UnalignedUploadsAreLost caught by "memory.4", "program.1" {
        unsafe fn copy(&self, on: RawStream, to: Address, from: Address, bytes: usize, way: Direction) -> Result<()> {
            let lost = way == Direction::HostToDevice && !from.is_multiple_of(16);
            if lost { Ok(()) } else { self.inner().copy(on, to, from, bytes, way) }
        }
    }

    CopyTruncatesAt4Gib caught by "memory::fills_and_copies_pass_2_to_the_32" {
        unsafe fn copy(&self, on: RawStream, to: Address, from: Address, bytes: usize, way: Direction) -> Result<()> {
            self.inner().copy(on, to, from, bytes as u32 as usize, way)
        }
    }

    FillTruncatesAt2Gib caught by "memory::fills_and_copies_pass_2_to_the_31" {
        unsafe fn fill(&self, on: RawStream, to: Address, pattern: Pattern, count: usize) -> Result<()> {
            self.inner().fill(on, to, pattern, count % (1 << 31))
        }
    }

    FillRepeatsOneByte caught by "memory.6" {
        unsafe fn fill(&self, on: RawStream, to: Address, pattern: Pattern, count: usize) -> Result<()> {
            match pattern {
                Pattern::U16(value) => self.inner().fill(on, to, Pattern::U8(value as u8), 2 * count),
                _ => self.inner().fill(on, to, pattern, count),
            }
        }
    }

    FillGoesOneTooFar caught by "memory.6" {
        unsafe fn fill(&self, on: RawStream, to: Address, pattern: Pattern, count: usize) -> Result<()> {
            self.inner().fill(on, to, pattern, count + usize::from(pattern.width() == 4))
        }
    }

    AllocationWaitsForKernels(Option<RawEvent>) caught by "memory.10" {
        unsafe fn launch(&self, on: RawStream, kernel: RawKernel, shape: &Launch, values: RawArguments<'_>) -> Result<()> {
            self.inner().launch(on, kernel, shape, values)?;
            *self.state.lock() = Some(end_of(self.inner(), on)?);
            Ok(())
        }

        fn allocate(&self, device: Ordinal, bytes: usize) -> Result<Address> {
            let running = *self.state.lock();
            // SAFETY: the event is never destroyed.
            let idle = || running.map_or(Ok(true), |event| unsafe { self.inner().query_event(event) });
            self.inner.wait_for(&"kernels", Duration::from_secs(60), || Ok(idle()?.then_some(())))?;
            self.inner().allocate(device, bytes)
        }
    }

    PinningMakesACopy caught by "memory.13" {
        unsafe fn pin(&self, device: Ordinal, _: NonNull<u8>, bytes: usize) -> Result<RawPinned> {
            self.inner().allocate_pinned(device, bytes)
        }

        unsafe fn unpin(&self, device: Ordinal, pinned: RawPinned) -> Result<()> {
            self.inner().free_pinned(device, pinned)
        }
    }
}
