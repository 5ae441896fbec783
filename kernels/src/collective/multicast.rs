//! The all-reduce on multicast buffers.

use symgpu_hal::{Kernel, Launch, Result};

use super::abi::{self, ARRIVE, AWAIT, BULK_THREADS, COPY_TILE, LEAVE, QUAD_BYTES};
use super::bulk::{Area, Slice, TwoShot};
use super::request::Request;
use super::route::Enqueue;
use super::session::Session;
use super::state::{State, fast_sum};
use super::{Collective, DataType, Reduce};

/// Through the switch where it can be, and otherwise the same steps over peer pointers.
pub struct Multicast;

/// A request that the switch can do.
pub struct InHardware<'a> {
    kernel: &'a Kernel,
    input: u64,
    output: u64,
}

impl<'a> InHardware<'a> {
    /// Ranks that agree on the request get the same answer.
    pub fn of(state: &'a State, request: &Request<'_>) -> Option<Self> {
        let reduction = request.elements.reduction.filter(|_| request.collective == Collective::AllReduce)?;
        let kernel = &state.kernels.multimem_sum.as_ref()?[fast_sum(reduction)?];
        // The switch hands back the sum in the element's type, which must lose a mean neither range nor a digit.
        let is_exact = match reduction.data_type {
            _ if reduction.reduce == Reduce::Sum => true,
            DataType::BF16 => state.layout.ranks.is_power_of_two(),
            data_type => data_type == DataType::F32,
        };
        let input = state.team.locate(request.input)?.multicast?;
        let output = state.team.locate(request.output)?.multicast?;
        let is_aligned = (input | output | request.piece as u64).is_multiple_of(QUAD_BYTES as u64);
        (is_exact && is_aligned).then_some(Self { kernel, input, output })
    }
}

impl Enqueue for Multicast {
    fn enqueue(&self, session: &Session<'_>, request: &Request<'_>) -> Result<()> {
        let state = session.state;
        let Some(InHardware { kernel, input, output }) = InHardware::of(state, request) else {
            return TwoShot.enqueue(session, request);
        };
        let slice = Slice::of(&state.team, request.piece);
        let place = |base| Area { base, distances: 0, pitch: 0 }.advanced(slice.start).here(1);
        let shape =
            Launch::new(slice.longest.div_ceil(COPY_TILE).min(state.layout.bulk_blocks) as u32, BULK_THREADS);
        session.launch_in_steps(kernel, shape, ARRIVE | AWAIT | LEAVE, |call| abi::Bulk {
            call,
            sources: place(input),
            targets: place(output),
            bytes: slice.len as u64,
            tickets: state.tickets(),
            reduction: session.reduction(request),
            ..bytemuck::Zeroable::zeroed()
        })
    }
}
