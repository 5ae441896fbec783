//! Queueing the launches of one call.

use std::cell::Cell;

use symgpu_hal::extend::{Arguments, Usage};
use symgpu_hal::{Argument, AsView, Kernel, Launch, Pod, Result, Stream, View};

use super::abi::{self, ARRIVE, AWAIT, LEAVE, MEETING_THREADS};
use super::request::Request;
use super::state::State;
use super::turn::abandon;

/// One thread's turn to queue work of a communicator.
pub struct Session<'a> {
    pub state: &'a State,
    pub stream: &'a Stream,
    buffers: &'a [View<'a, u8>],
    signature: u64,
    /// Whether something has been queued, so that a failure leaves the ranks out of step.
    started: Cell<bool>,
}

impl<'a> Session<'a> {
    /// Runs `enqueue`, whose kernels touch only `buffers`, the peers' copies of them and the communicator's memory.
    pub fn run(
        state: &'a State,
        stream: &'a Stream,
        buffers: &'a [View<'a, u8>],
        signature: u64,
        enqueue: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        let team = &state.team;
        team.require_stream(stream)?;
        let _turn = state.turns.take(team)?;
        let session = Self { state, stream, buffers, signature, started: Cell::new(false) };
        enqueue(&session).inspect_err(|error| {
            if session.started.get() {
                abandon(team, error);
            }
        })
    }

    pub fn call(&self, steps: u32) -> abi::Call {
        abi::Call {
            team: self.state.team.handle(),
            desks: self.state.desks(),
            signature: self.signature,
            desk_words: (self.state.layout.desk_bytes() / size_of::<u64>()) as u32,
            steps,
        }
    }

    pub fn reduction(&self, request: &Request<'_>) -> abi::Reduction {
        let (data_type, operation) =
            request.elements.reduction.map_or((0, 0), |how| (how.data_type as u8, how.reduce as u8));
        abi::Reduction { data_type, operation, ranks: self.state.layout.ranks as u16 }
    }

    /// Launches a kernel whose one parameter is `job`.
    pub fn launch(&self, kernel: &Kernel, shape: Launch, job: impl Pod) -> Result<()> {
        // Every kernel first awaits the one before it, so its own start can overlap that one's end.
        let shape = shape.early_start();
        // SAFETY: this module's callers pair each kernel with its struct, whose addresses lie within the checked
        // buffers or the communicator's memory. `Job` keeps both, and a peer's copy is touched only once that peer
        // has shown the same signature. Every wait has the team's deadline.
        unsafe { self.stream.launch(kernel, shape, &[&Job { session: self, job }]) }?;
        self.started.set(true);
        Ok(())
    }

    /// Launches a kernel that meets its peers: once, or where kernels may not spin, in two parts between gates.
    pub fn launch_in_steps<J: Pod>(
        &self,
        kernel: &Kernel,
        shape: Launch,
        steps: u32,
        job: impl Fn(abi::Call) -> J,
    ) -> Result<()> {
        let team = &self.state.team;
        if team.may_spin() {
            return self.launch(kernel, shape, job(self.call(steps)));
        }
        self.launch(kernel, shape, job(self.call(ARRIVE)))?;
        team.flag_barrier(self.stream)?;
        self.launch(kernel, shape, job(self.call(AWAIT)))?;
        if steps & LEAVE != 0 {
            team.flag_barrier(self.stream)?;
            self.note_end()?;
        }
        Ok(())
    }

    /// A barrier that also compares the signatures.
    pub fn meet(&self) -> Result<()> {
        self.launch_in_steps(
            &self.state.kernels.meet,
            Launch::new(1, MEETING_THREADS),
            ARRIVE | AWAIT,
            |call| call,
        )
    }

    /// Extends the call to what has been queued without a launch: its buffers stay, and later calls come after it.
    pub fn note_end(&self) -> Result<()> {
        let mut usage = Usage::new();
        self.note(&mut usage);
        self.stream.submit("Communicator", &usage, |_, _| Ok(()))
    }

    fn note<'u>(&'u self, usage: &mut Usage<'u>) {
        let state = self.state;
        state.team.add_to(usage);
        usage.serialize(&state.serial).touch(state.control.view()).touch(state.scratch.view());
        for &buffer in self.buffers {
            usage.touch(buffer);
        }
    }
}

struct Job<'a, J> {
    session: &'a Session<'a>,
    job: J,
}

impl<J: Pod> Argument for Job<'_, J> {
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
        self.session.note(arguments.value(self.job).usage());
        Ok(())
    }
}
