//! Flaws in capture and replay.

use crate::flaw::*;

flaws! {
    CaptureAlsoRuns caught by "graph.1" {
        unsafe fn end_capture(&self, on: RawStream) -> Result<RawGraph> {
            let graph = self.inner().end_capture(on)?;
            self.inner().launch_graph(on, graph).map(|()| graph)
        }
    }

    CapturedForksAreNotJoined caught by "graph.2" {
        unsafe fn wait_event(&self, on: RawStream, event: RawEvent) -> Result<()> {
            if self.inner().is_capturing(on)? { Ok(()) } else { self.inner().wait_event(on, event) }
        }
    }

    FailedCaptureSticks(Option<Error>) caught by "graph.3" {
        unsafe fn begin_capture(&self, on: RawStream) -> Result<()> {
            let stuck = self.state.lock().clone();
            stuck.map_or_else(|| self.inner().begin_capture(on), Err)
        }

        unsafe fn end_capture(&self, on: RawStream) -> Result<RawGraph> {
            self.inner().end_capture(on).inspect_err(|error| *self.state.lock() = Some(error.clone()))
        }
    }

    /// As a driver does in its global mode of capture.
    CaptureForbidsAllocation(Option<RawStream>) caught by "graph.5" {
        unsafe fn begin_capture(&self, on: RawStream) -> Result<()> {
            *self.state.lock() = Some(on);
            self.inner().begin_capture(on)
        }

        unsafe fn end_capture(&self, on: RawStream) -> Result<RawGraph> {
            *self.state.lock() = None;
            self.inner().end_capture(on)
        }

        fn allocate(&self, device: Ordinal, bytes: usize) -> Result<Address> {
            if self.state.lock().is_some() {
                return Err(Error::new(ErrorKind::InvalidState, "a stream is capturing"));
            }
            self.inner().allocate(device, bytes)
        }
    }

    GraphsRunOnce(HashSet<RawGraph>) caught by "graph.6", "program.1" {
        unsafe fn launch_graph(&self, on: RawStream, graph: RawGraph) -> Result<()> {
            if self.state.lock().insert(graph) { self.inner().launch_graph(on, graph) } else { Ok(()) }
        }
    }

    FillsAreNotCaptured caught by "graph.6" {
        unsafe fn fill(&self, on: RawStream, to: Address, pattern: Pattern, count: usize) -> Result<()> {
            if self.inner().is_capturing(on)? { Ok(()) } else { self.inner().fill(on, to, pattern, count) }
        }
    }

    WordWaitsAreNotCaptured caught by "graph::word_operations_replay" {
        unsafe fn word_ops(&self, on: RawStream, ops: &[WordOp]) -> Result<()> {
            let capturing = self.inner().is_capturing(on)?;
            changed_ops(self.inner(), on, ops, |op| (!capturing || matches!(op, WordOp::Write(..))).then_some(op))
        }
    }

    TheLatestGraphRuns(Option<RawGraph>) caught by "graph.6" {
        unsafe fn end_capture(&self, on: RawStream) -> Result<RawGraph> {
            self.inner().end_capture(on).inspect(|&graph| *self.state.lock() = Some(graph))
        }

        unsafe fn launch_graph(&self, on: RawStream, graph: RawGraph) -> Result<()> {
            let latest = self.state.lock().unwrap_or(graph);
            self.inner().launch_graph(on, latest)
        }
    }

    ReplaysRunWhereTheyWereCaptured(HashMap<RawGraph, RawStream>) caught by "graph.7" {
        unsafe fn end_capture(&self, on: RawStream) -> Result<RawGraph> {
            self.inner().end_capture(on).inspect(|&graph| _ = self.state.lock().insert(graph, on))
        }

        unsafe fn launch_graph(&self, _: RawStream, graph: RawGraph) -> Result<()> {
            let home = self.state.lock()[&graph];
            self.inner().launch_graph(home, graph)
        }
    }
}
