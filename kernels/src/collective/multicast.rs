//! Collectives through the switch (NVLS), and the test that it must pass first.

use bytemuck::cast_slice;
use symgpu_hal::{AsView, Error, ErrorKind, Kernel, Launch, Result, bf16, f16};
use symgpu_team::{MulticastBuffer, MulticastOptions};

use super::abi::{self, ARRIVE, AWAIT, COPY_TILE, LEAVE, PIPELINE_SLOTS, QUAD_BYTES, TILE_THREADS};
use super::choice::Shape;
use super::direct::{Area, OneShot, Slice, TwoShot};
use super::kernels::Sums;
use super::pipeline::{Pipeline, Scratch};
use super::request::{Buffers, Elements, Request};
use super::route::{Enqueue, Forced};
use super::session::Session;
use super::state::{State, handle_of};
use super::{Algorithm, BufferKind, Choice, Collective, CommunicatorOptions, DataType, Reduce};
use crate::library;

/// Enough for the few blocks that multicast takes.
const MOST_SCRATCH: usize = 8 << 20;

/// What a communicator needs to use the switch.
pub struct Switch {
    pub buffer: MulticastBuffer<u8>,
    scratch: (Scratch, u64),
    direct_sum: Sums,
    pipeline_sum: Sums,
    pipeline_copy: Kernel,
}

impl Switch {
    /// Gives the communicator a switch, if all ranks can set one up and it sums known data right. Collective.
    pub fn set_up(state: &mut State, options: &CommunicatorOptions) -> Result<()> {
        let hardware = state.layout.hardware;
        let is_possible =
            hardware.multicast && hardware.may_spin && !hardware.is_shared && !hardware.through_host;
        // Between two ranks the switch saves no traffic.
        let is_forced = options.algorithm == Algorithm::Multicast;
        let is_wanted = !options.deterministic && (state.layout.ranks > 2 || is_forced);
        if !is_possible || !is_wanted {
            return Ok(());
        }
        let outcome = Self::new(state, is_forced).and_then(|switch| {
            state.switch = Some(switch);
            state.team.agree(self_test(state))
        });
        if let Err(error) = outcome {
            state.switch = None;
            state.team.check()?;
            tracing::warn!(%error, "collectives do without hardware multicast");
        }
        Ok(())
    }

    fn new(state: &State, is_forced: bool) -> Result<Self> {
        let (team, layout) = (&state.team, &state.layout);
        let cells = 2 * layout.ranks;
        let bytes =
            layout.pipeline_bytes.min(MOST_SCRATCH).max(cells * PIPELINE_SLOTS * layout.least_chunk());
        // The recommended granularity can be 512 MiB, and `Auto` sends nothing through the scratch memory.
        let options = MulticastOptions::new().require_hardware();
        let options = if is_forced { options.recommended_granularity() } else { options };
        let buffer = MulticastBuffer::new(team, bytes, options)?;
        let load = || {
            let module = library::module(team.device(), "collectives_multimem")?;
            let multicast = team.locate(buffer.view()).and_then(|located| located.multicast);
            let multicast =
                multicast.ok_or_else(|| Error::unsupported("the buffer has no multicast address"))?;
            Ok(Self {
                scratch: (Scratch { handle: handle_of(team, buffer.view())?, bytes, cells }, multicast),
                buffer: buffer.labelled("a communicator's multicast scratch memory"),
                direct_sum: Sums::load(&module, "multimem_sum")?,
                pipeline_sum: Sums::load(&module, "multimem_pipeline_sum")?,
                pipeline_copy: module.kernel("multimem_pipeline_copy")?,
            })
        };
        team.agree(load())
    }
}

/// All-reduces small whole numbers of each type, whose sum is the same in any order.
fn self_test(state: &State) -> Result<()> {
    let (rank, ranks) = (state.team.rank(), state.team.size());
    let stream = state.team.device().stream()?;
    // Long enough for every rank to own a slice. With 64 ranks, the sums still fit the 8 bits of a bf16.
    let value = |rank: usize, index: usize| ((index / (rank + 1) + rank) % 4) as f32;
    let len = ranks * super::direct::GRAIN / 2;
    let input = Vec::from_iter((0..len).map(|index| value(rank, index)));
    let sums = Vec::from_iter((0..len).map(|index| (0..ranks).map(|rank| value(rank, index)).sum()));
    let encode = |data_type, values: &[f32]| match data_type {
        DataType::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
        DataType::BF16 => values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect(),
        _ => cast_slice(values).to_vec(),
    };
    let types = [DataType::F32, DataType::F16, DataType::BF16];
    // A rank that failed to allocate must not leave the others waiting in a kernel.
    let buffers: Vec<_> = state
        .team
        .agree(types.iter().map(|&data_type| stream.upload(&encode(data_type, &input))).collect())?;
    for (data_type, buffer) in types.into_iter().zip(&buffers) {
        let (elements, buffer) =
            (Elements::reduced(Reduce::Sum.on(data_type)), Buffers::InPlace(buffer.view()));
        let request = Request::new(Collective::AllReduce, elements, buffer, 0, (rank, ranks))?;
        Forced::Algorithm(Algorithm::Multicast).enqueue(state, &stream, &request)?;
    }
    for (data_type, buffer) in types.into_iter().zip(&buffers) {
        if stream.download(buffer)? != encode(data_type, &sums) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("the switch gave a wrong sum of {data_type}"),
            ));
        }
    }
    Ok(())
}

/// Through the switch where it can be, and otherwise through the peers' addresses.
pub struct Multicast;

impl Multicast {
    /// Whether [`Algorithm::Auto`] takes the switch. It does for multicast buffers, where packets would not be faster.
    pub fn is_default_for(state: &State, request: &Request<'_>) -> bool {
        // The built-in table decides, as tuning must not change a result's bits.
        let shape =
            Shape { collective: request.collective, kind: BufferKind::Symmetric, piece: request.piece };
        state.layout.ranks > 2
            && Self::on_buffers(state, request).is_some()
            && shape.built_in(&state.layout).algorithm != Algorithm::Packets
    }

    /// The kernel among `sums` for the request, if the switch can do its reduction.
    fn sum<'a>(sums: &'a Sums, state: &State, elements: Elements) -> Option<&'a Kernel> {
        let how = elements.reduction?;
        // The switch rounds the sum to the element's type. A mean of that must not be rounded a second time.
        let is_exact = match how.data_type {
            _ if how.reduce == Reduce::Sum => true,
            DataType::BF16 => elements.divisor.map_or(state.layout.ranks, usize::from).is_power_of_two(),
            data_type => data_type == DataType::F32,
        };
        sums.get(how).filter(|_| is_exact)
    }

    /// The kernel and the multicast addresses of the input and the output, if no scratch memory is needed.
    fn on_buffers<'a>(state: &'a State, request: &Request<'_>) -> Option<(&'a Kernel, u64, u64)> {
        let switch = state.switch.as_ref().filter(|_| request.collective == Collective::AllReduce)?;
        let kernel = Self::sum(&switch.direct_sum, state, request.elements)?;
        let input = state.team.locate(request.input)?.multicast?;
        let output = state.team.locate(request.output)?.multicast?;
        (input | output | request.piece as u64)
            .is_multiple_of(QUAD_BYTES as u64)
            .then_some((kernel, input, output))
    }
}

impl Enqueue for Multicast {
    fn enqueue(&self, session: &Session<'_>, request: &Request<'_>, choice: Choice) -> Result<()> {
        let (state, ranks) = (session.state, session.state.layout.ranks);
        if let Some((kernel, input, output)) = Self::on_buffers(state, request) {
            let slice = Slice::of(request.piece, Some(state.team.rank()), ranks);
            let blocks = slice.longest.div_ceil(COPY_TILE).min(choice.blocks_within(state.layout.blocks));
            let job = abi::Direct {
                call: session.call(ARRIVE | AWAIT | LEAVE),
                sources: Area::of(session, request.input, 0).advanced(slice.start).on(0..ranks, 0),
                targets: Area { base: output, peer_offsets: 0, pitch: 0 }.advanced(slice.start).here(1),
                multicast_source: input + slice.start as u64,
                bytes: slice.len as u64,
                tickets: state.tickets(),
                reduction: session.reduction(request),
                ..bytemuck::Zeroable::zeroed()
            };
            return session.launch(kernel, Launch::new(blocks as u32, TILE_THREADS), job);
        }
        let staged = state.switch.as_ref().and_then(|switch| match request.elements.reduction {
            None => Some((&switch.pipeline_copy, switch.scratch)),
            Some(_) => Some((Self::sum(&switch.pipeline_sum, state, request.elements)?, switch.scratch)),
        });
        let has_slices = !request.collective.scatters() && !request.collective.gathers();
        match staged {
            Some((kernel, scratch)) => Pipeline::over_multicast(session, request, choice, kernel, scratch),
            None if has_slices => {
                TwoShot.enqueue(session, request, Choice::of(&state.layout, Algorithm::TwoShot))
            }
            None => OneShot.enqueue(session, request, Choice::of(&state.layout, Algorithm::OneShot)),
        }
    }
}
