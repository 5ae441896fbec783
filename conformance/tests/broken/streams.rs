//! Flaws in the order and the progress of streams, and in their operations on words.

use crate::flaw::*;

flaws! {
    FillsIgnoreTheirStream caught by "stream.1", "stream.2", "program.1" {
        unsafe fn fill(&self, on: RawStream, to: Address, pattern: Pattern, count: usize) -> Result<()> {
            self.inner().fill(beside(self.inner(), on)?, to, pattern, count)
        }
    }

    /// As a driver does that reads the host's memory inside the call.
    UploadsRunEarly caught by "stream.2" {
        unsafe fn copy(&self, on: RawStream, to: Address, from: Address, bytes: usize, way: Direction) -> Result<()> {
            let early = if way == Direction::HostToDevice { beside(self.inner(), on)? } else { on };
            self.inner().copy(early, to, from, bytes, way)?;
            self.inner().wait_event(on, end_of(self.inner(), early)?)
        }
    }

    FullQueueDropsWork(usize) caught by "stream.1" {
        unsafe fn fill(&self, on: RawStream, to: Address, pattern: Pattern, count: usize) -> Result<()> {
            *self.state.lock() += 1;
            if *self.state.lock() == 1024 { Ok(()) } else { self.inner().fill(on, to, pattern, count) }
        }
    }

    WritesWaitForAFlush(HashMap<RawStream, Vec<WordOp>>) caught by "stream.3" {
        unsafe fn word_ops(&self, on: RawStream, ops: &[WordOp]) -> Result<()> {
            self.state.lock().entry(on).or_default().extend(ops);
            Ok(())
        }

        unsafe fn record_event(&self, event: RawEvent, on: RawStream) -> Result<()> {
            let pending = self.state.lock().remove(&on).unwrap_or_default();
            changed_ops(self.inner(), on, &pending, Some)?;
            self.inner().record_event(event, on)
        }
    }

    OneQueueForAll(Option<RawStream>) caught by "stream.4" {
        fn create_stream(&self, device: Ordinal, priority: Priority) -> Result<RawStream> {
            let stream = self.inner().create_stream(device, priority)?;
            Ok(*self.state.lock().get_or_insert(stream))
        }

        unsafe fn destroy_stream(&self, _: RawStream) -> Result<()> {
            Ok(())
        }
    }

    StreamsRunOut(usize) caught by "stream.6" {
        fn create_stream(&self, device: Ordinal, priority: Priority) -> Result<RawStream> {
            *self.state.lock() += 1;
            if *self.state.lock() > 128 {
                return Err(Error::new(ErrorKind::LimitExceeded, "no stream is left"));
            }
            self.inner().create_stream(device, priority)
        }
    }

    StreamsLeakMemory caught by "program.3" {
        fn create_stream(&self, device: Ordinal, priority: Priority) -> Result<RawStream> {
            self.inner().allocate(device, 128 << 20)?;
            self.inner().create_stream(device, priority)
        }
    }

    SignalBeforeItsData caught by "stream.7" {
        unsafe fn word_ops(&self, on: RawStream, ops: &[WordOp]) -> Result<()> {
            let early = if matches!(ops, [WordOp::Write(..)]) { beside(self.inner(), on)? } else { on };
            self.inner().word_ops(early, ops)
        }
    }

    WritesHave32Bits caught by "stream.7" {
        unsafe fn word_ops(&self, on: RawStream, ops: &[WordOp]) -> Result<()> {
            changed_ops(self.inner(), on, ops, |op| match op {
                WordOp::Write(at, value) => Some(WordOp::Write(at, value & 0xffff_ffff)),
                wait => Some(wait),
            })
        }
    }

    BatchesRunBackwards caught by "stream.7", "stream.8" {
        unsafe fn word_ops(&self, on: RawStream, ops: &[WordOp]) -> Result<()> {
            self.inner().word_ops(on, &ops.iter().rev().copied().collect::<Vec<_>>())
        }
    }

    EqualMeansAtLeast caught by "stream.8" {
        unsafe fn word_ops(&self, on: RawStream, ops: &[WordOp]) -> Result<()> {
            changed_ops(self.inner(), on, ops, |op| match op {
                WordOp::WaitEqual(at, value) => Some(WordOp::WaitAtLeast(at, value)),
                other => Some(other),
            })
        }
    }

    AtLeastMeansEqual caught by "stream.8" {
        unsafe fn word_ops(&self, on: RawStream, ops: &[WordOp]) -> Result<()> {
            changed_ops(self.inner(), on, ops, |op| match op {
                WordOp::WaitAtLeast(at, value) => Some(WordOp::WaitEqual(at, value)),
                other => Some(other),
            })
        }
    }

    WordWaitsAreDropped caught by "stream.8" {
        unsafe fn word_ops(&self, on: RawStream, ops: &[WordOp]) -> Result<()> {
            changed_ops(self.inner(), on, ops, |op| matches!(op, WordOp::Write(..)).then_some(op))
        }
    }
}
