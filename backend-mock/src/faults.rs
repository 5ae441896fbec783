//! Fault injection: failed calls, lost devices, and ranks that die or are late.

use std::time::Duration;

use symgpu_hal::raw::Ordinal;
use symgpu_hal::{Error, ErrorKind, Result};

/// A kind of call that a [`Fault`] counts. All but the first two are calls to the backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Call {
    /// Any call that the program makes to the safe API.
    AnyApi,
    /// A call that the program makes to the safe API, named as errors name it, such as `Stream::copy`.
    Api(&'static str),
    /// An allocation of any kind: device memory, pinned memory or a segment.
    AnyAllocation,
    /// Allocating device memory. The safe layer caches it, so not every buffer makes this call.
    Allocate,
    /// Allocating pinned memory.
    AllocatePinned,
    /// Pinning existing memory.
    Pin,
    /// Creating a stream or a DMA engine.
    CreateStream,
    /// Queueing a copy.
    Copy,
    /// Queueing a fill.
    Fill,
    /// Queueing writes of, and waits for, words.
    WordOps,
    /// Creating an event.
    CreateEvent,
    /// Recording an event.
    RecordEvent,
    /// Making a stream wait for an event.
    WaitEvent,
    /// Asking whether an event has been reached.
    QueryEvent,
    /// Loading a module.
    LoadModule,
    /// Finding a kernel in a module.
    FindKernel,
    /// Launching a kernel.
    Launch,
    /// Beginning a capture.
    BeginCapture,
    /// Ending a capture.
    EndCapture,
    /// Launching a graph.
    LaunchGraph,
    /// Creating a segment of a heap.
    CreateSegment,
    /// Mapping a segment.
    MapSegment,
    /// Exporting a segment.
    ExportSegment,
    /// Importing a segment.
    ImportSegment,
    /// Creating a multicast group.
    CreateMulticast,
    /// Exporting a multicast group.
    ExportMulticast,
    /// Importing a multicast group.
    ImportMulticast,
    /// Adding a device to a multicast group.
    AddMulticastDevice,
    /// Binding a segment to a multicast group.
    BindMulticast,
    /// Mapping a multicast group.
    MapMulticast,
}

impl Call {
    fn covers(self, call: Self) -> bool {
        match self {
            Self::AnyApi => matches!(call, Self::Api(_)),
            Self::AnyAllocation => {
                matches!(call, Self::Allocate | Self::AllocatePinned | Self::CreateSegment)
            }
            _ => self == call,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Fail(ErrorKind),
    LoseDevice(Ordinal),
    Kill,
    Delay(Duration),
}

/// Something that goes wrong on purpose, at a chosen call.
///
/// ```
/// # use symgpu_mock::{Call, Fault};
/// let third_launch_of_rank_1 = Fault::fail(Call::Launch).on_rank(1).nth(3);
/// let death_in_a_copy = Fault::kill(2).at(Call::Copy);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Fault {
    effect: Effect,
    call: Call,
    rank: Option<usize>,
    nth: u64,
    onwards: bool,
}

impl Fault {
    fn new(effect: Effect, call: Call) -> Self {
        Self { effect, call, rank: None, nth: 1, onwards: false }
    }

    /// A call to the backend fails with [`ErrorKind::Driver`].
    pub fn fail(call: Call) -> Self {
        Self::fail_with(call, ErrorKind::Driver)
    }

    /// A call to the backend fails with this kind of error.
    pub fn fail_with(call: Call, kind: ErrorKind) -> Self {
        Self::new(Effect::Fail(kind), call)
    }

    /// Every allocation from the [`nth`](Self::nth) on fails with [`ErrorKind::OutOfMemory`].
    pub fn out_of_memory() -> Self {
        Self::fail_with(Call::AnyAllocation, ErrorKind::OutOfMemory).onwards()
    }

    /// A device is lost for good, with its queued work.
    pub fn lose_device(device: usize) -> Self {
        Self::new(Effect::LoseDevice(device), Call::AnyApi)
    }

    /// A rank dies: its queued work is dropped and its thread unwinds. That alone does not fail the run.
    ///
    /// Set [`at`](Self::at) a call to the backend, it dies as its next call to the safe API begins.
    pub fn kill(rank: usize) -> Self {
        Self::new(Effect::Kill, Call::AnyApi).on_rank(rank)
    }

    /// A rank sleeps, at the point where [`kill`](Self::kill) would end it.
    pub fn delay(rank: usize, time: Duration) -> Self {
        Self::new(Effect::Delay(time), Call::AnyApi).on_rank(rank)
    }

    /// Counts only the calls of one rank, and of the library's threads that it started.
    pub fn on_rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// Counts calls of this kind.
    pub fn at(self, call: Call) -> Self {
        Self { call, ..self }
    }

    /// Strikes at this call, counted from 1. The default is the first.
    pub fn nth(self, nth: u64) -> Self {
        Self { nth, ..self }
    }

    /// Strikes at every later call too.
    pub fn onwards(self) -> Self {
        Self { onwards: true, ..self }
    }

    pub(crate) fn validate(&self, devices: usize) -> Result<()> {
        match (self.effect, self.call) {
            _ if self.nth == 0 => Err(Error::invalid("a fault counts its calls from 1")),
            (Effect::Fail(_), Call::AnyApi | Call::Api(_)) => Err(Error::invalid(
                "only calls to the backend can be made to fail; name one, such as Call::Copy",
            )),
            (Effect::LoseDevice(device), _) if device >= devices => {
                Err(Error::invalid(format!("a fault names device {device}, but there are {devices}")))
            }
            _ => Ok(()),
        }
    }
}

/// The payload with which a killed rank unwinds.
pub(crate) struct Killed;

/// The faults of one machine, and their counts.
#[derive(Default)]
pub(crate) struct Injector {
    armed: Vec<(Fault, u64)>,
    /// Kills and delays that wait for their rank's next call to the safe API.
    due: Vec<(Option<usize>, Effect)>,
    pub fired: usize,
}

impl Injector {
    pub fn arm(&mut self, fault: Fault) {
        self.armed.push((fault, 0));
    }

    /// Counts a call, and returns the effects that happen at once.
    pub fn count(&mut self, call: Call, rank: Option<usize>) -> Vec<Effect> {
        let mut effects = Vec::new();
        for (fault, seen) in &mut self.armed {
            if !fault.call.covers(call) || (fault.rank.is_some() && fault.rank != rank) {
                continue;
            }
            *seen += 1;
            if *seen == fault.nth || (fault.onwards && *seen > fault.nth) {
                self.fired += 1;
                match fault.effect {
                    Effect::Kill | Effect::Delay(_) => self.due.push((rank, fault.effect)),
                    effect => effects.push(effect),
                }
            }
        }
        effects
    }

    pub fn take_due(&mut self, rank: Option<usize>) -> Option<Effect> {
        let index = self.due.iter().position(|(victim, _)| *victim == rank)?;
        Some(self.due.remove(index).1)
    }
}
