//! Large messages: ranks read and write each other's buffers, or a copy of them in scratch memory.

use std::ops::Range;

use symgpu_hal::{Kernel, Launch, Result, View};
use symgpu_team::Team;

use super::Collective;
use super::abi::{self, ARRIVE, AWAIT, BULK_THREADS, COPY_TILE, LEAVE, QUAD_BYTES, REDUCE_TILE};
use super::request::Request;
use super::route::Enqueue;
use super::session::Session;
use super::state::fast_sum;

/// Slices and rounds start at multiples of this, so that a warp's accesses fill whole cache lines.
pub const GRAIN: usize = 512;

/// How much of its input a rank fetches into its cache while the ranks meet, and from which size on that pays.
const WARM_BYTES: usize = 1 << 20;
const WARM_FROM: usize = 8 << 20;

/// From this size on, memory gains more from blocks that start in order than two more launches cost.
const OPEN_GRID_FROM: usize = 64 << 20;

pub struct OneShot;
pub struct TwoShot;

impl Enqueue for OneShot {
    fn enqueue(&self, session: &Session<'_>, request: &Request<'_>) -> Result<()> {
        Plan::new(session, request, false).enqueue()
    }
}

impl Enqueue for TwoShot {
    fn enqueue(&self, session: &Session<'_>, request: &Request<'_>) -> Result<()> {
        Plan::new(session, request, true).enqueue()
    }
}

/// The bytes of a piece that this rank works on.
pub struct Slice {
    pub start: usize,
    pub len: usize,
    /// Of any rank. Grids follow from this, as they must be equal.
    pub longest: usize,
}

impl Slice {
    pub fn of(team: &Team, bytes: usize) -> Self {
        let longest = bytes.div_ceil(team.size()).next_multiple_of(GRAIN);
        let start = bytes.min(team.rank() * longest);
        Self { start, len: longest.min(bytes - start), longest }
    }

    fn whole(bytes: usize) -> Self {
        Self { start: 0, len: bytes, longest: bytes }
    }
}

/// Pieces that lie `pitch` bytes apart.
#[derive(Clone, Copy)]
pub struct Area {
    pub base: u64,
    /// Zero unless peers can reach it.
    pub distances: u64,
    pub pitch: usize,
}

impl Area {
    pub fn of(session: &Session<'_>, view: View<'_, u8>, pitch: usize) -> Self {
        Self { base: view.address(), distances: session.state.distances(view), pitch }
    }

    pub fn scratch(session: &Session<'_>, pitch: usize) -> Self {
        let abi::Symmetric { local, distances } = session.state.scratch();
        Self { base: local, distances, pitch }
    }

    #[must_use]
    pub fn advanced(self, bytes: usize) -> Self {
        Self { base: self.base + bytes as u64, ..self }
    }

    /// The first `count` pieces of this rank.
    pub fn here(self, count: usize) -> abi::Places {
        abi::Places {
            base: self.base,
            distances: 0,
            stride: self.pitch as u64,
            first: 0,
            count: count as u32,
        }
    }

    /// One piece, on each of `ranks`.
    fn on(self, ranks: Range<usize>, piece: usize) -> abi::Places {
        let base = self.advanced(piece * self.pitch).base;
        let (first, count) = (ranks.start as u32, ranks.len() as u32);
        abi::Places { base, distances: self.distances, stride: 0, first, count }
    }
}

/// Copies `bytes` bytes of each of `pieces` pieces within this rank.
pub fn copy_here(session: &Session<'_>, to: Area, from: Area, pieces: usize, bytes: usize) -> Result<()> {
    let state = session.state;
    let blocks = (bytes.div_ceil(COPY_TILE) * pieces).min(2 * state.layout.bulk_blocks);
    let job = abi::Bulk {
        call: session.call(0),
        sources: from.here(pieces),
        targets: to.here(pieces),
        bytes: bytes as u64,
        tickets: state.tickets(),
        ..bytemuck::Zeroable::zeroed()
    };
    session.launch(&state.kernels.bulk_copy, Launch::new(blocks as u32, BULK_THREADS), job)
}

struct Plan<'a> {
    session: &'a Session<'a>,
    request: &'a Request<'a>,
    input: Area,
    output: Area,
    /// Each rank does one slice of the piece, for all.
    sliced: bool,
    /// Whether ranks read their peers' input, and whether they write their peers' output.
    pulls: bool,
    pushes: bool,
    stages_input: bool,
    stages_output: bool,
}

impl<'a> Plan<'a> {
    fn new(session: &'a Session<'a>, request: &'a Request<'a>, sliced: bool) -> Self {
        let collective = request.collective;
        let input = Area::of(session, request.input, request.piece);
        let output = Area::of(session, request.output, request.piece);
        let serves = |area: Area, pieces: usize| {
            let bits = area.base | if pieces > 1 { area.pitch as u64 } else { 0 };
            area.distances != 0
                && (request.elements.reduction.is_none() || bits.is_multiple_of(QUAD_BYTES as u64))
        };
        // Here one rank would overwrite what another has yet to read.
        let clashes =
            request.in_place && !sliced && matches!(collective, Collective::AllReduce | Collective::AllToAll);
        let (pulls, pushes) = (collective.shares_input(), sliced || collective.gathers());
        let stages_input = pulls && (clashes || !serves(input, request.input_pieces()));
        let stages_output = pushes && (clashes || !serves(output, request.output_pieces()));
        Self { session, request, input, output, sliced, pulls, pushes, stages_input, stages_output }
    }

    fn enqueue(&self) -> Result<()> {
        let (session, request) = (self.session, self.request);
        let rank = session.state.team.rank();
        let pieces = request.input_pieces().max(request.output_pieces());
        let round = match self.stages_input || self.stages_output {
            true => session.state.layout.scratch_bytes / pieces / GRAIN * GRAIN,
            false => request.piece,
        };
        for offset in (0..request.piece).step_by(round) {
            let bytes = round.min(request.piece - offset);
            let (input, output) = (self.input.advanced(offset), self.output.advanced(offset));
            let scratch = Area::scratch(session, bytes.next_multiple_of(GRAIN));
            if self.stages_input && request.senders().contains(&rank) {
                copy_here(session, scratch, input, request.input_pieces(), bytes)?;
            }
            let from = if self.stages_input { scratch } else { input };
            if self.collects(bytes) {
                self.exchange(scratch, from, bytes, false)?;
                self.collect(output, scratch, bytes)?;
                continue;
            }
            self.exchange(if self.stages_output { scratch } else { output }, from, bytes, self.pushes)?;
            if self.stages_output && self.needs_result() {
                copy_here(session, output, scratch, request.output_pieces(), bytes)?;
            }
        }
        Ok(())
    }

    /// Whether ranks fetch the summed slices straight into their output. That saves a pass through scratch memory
    /// and costs two meetings, so it is for long messages.
    fn collects(&self, bytes: usize) -> bool {
        let state = self.session.state;
        let is_long = self.request.piece > state.layout.scratch_bytes;
        self.request.collective == Collective::AllReduce
            && (self.sliced && self.stages_output && is_long && state.team.may_spin())
            && bytes.is_multiple_of(state.layout.ranks * GRAIN)
    }

    /// Copies each rank's slice of `from` to its place in `to`.
    fn collect(&self, to: Area, from: Area, bytes: usize) -> Result<()> {
        let (state, ranks) = (self.session.state, self.session.state.layout.ranks);
        let slice = bytes / ranks;
        self.launch(&state.kernels.bulk_copy, slice.div_ceil(COPY_TILE) * ranks, bytes, |call| abi::Bulk {
            call,
            sources: abi::Places { stride: slice as u64, ..from.on(0..ranks, 0) },
            targets: Area { pitch: slice, ..to }.here(ranks),
            bytes: slice as u64,
            tickets: state.tickets(),
            ..bytemuck::Zeroable::zeroed()
        })
    }

    fn needs_result(&self) -> bool {
        let (request, rank) = (self.request, self.session.state.team.rank());
        let has_it = request.collective == Collective::Broadcast && request.in_place && rank == request.root;
        request.receivers().contains(&rank) && !has_it
    }

    fn exchange(&self, to: Area, from: Area, bytes: usize, pushes: bool) -> Result<()> {
        let (request, state) = (self.request, self.session.state);
        let rank = state.team.rank();
        let slice = if self.sliced { Slice::of(&state.team, bytes) } else { Slice::whole(bytes) };
        let own_bytes = if self.pushes || self.needs_result() { slice.len } else { 0 };
        // Each peer starts at the head of its slice, or of its piece.
        let (warm_base, warm_stride) = (from.base, if self.sliced { slice.longest } else { from.pitch });
        let is_spread =
            request.elements.reduction.is_some() && (self.sliced || request.collective.scatters());
        let warms = is_spread && slice.longest * state.layout.ranks >= WARM_FROM;
        let warm_bytes = if warms { WARM_BYTES / state.layout.ranks / GRAIN * GRAIN } else { 0 };
        let (to, from) = (to.advanced(slice.start), from.advanced(slice.start));
        let sources = match self.pulls {
            true => from.on(request.senders(), rank % request.input_pieces()),
            false => from.here(request.input_pieces()),
        };
        let targets = match pushes {
            true => to.on(request.receivers(), rank % request.output_pieces()),
            false => to.here(1),
        };
        let (kernel, tiles) = match request.elements.reduction.map(fast_sum) {
            None => (&state.kernels.bulk_copy, slice.longest.div_ceil(COPY_TILE) * sources.count as usize),
            Some(None) => (&state.kernels.bulk_reduce, slice.longest.div_ceil(REDUCE_TILE)),
            Some(Some(sum)) => (&state.kernels.bulk_sum[sum], slice.longest.div_ceil(REDUCE_TILE)),
        };
        let job = |call| abi::Bulk {
            call,
            sources,
            targets,
            bytes: own_bytes as u64,
            tickets: state.tickets(),
            reduction: self.session.reduction(request),
            warm_bytes: warm_bytes as u32,
            warm_base,
            warm_stride: warm_stride as u64,
        };
        self.launch(kernel, tiles, slice.longest * state.layout.ranks, job)
    }

    /// Does the tiles of a message of `bytes` bytes between two meetings.
    fn launch(
        &self,
        kernel: &Kernel,
        tiles: usize,
        bytes: usize,
        job: impl Fn(abi::Call) -> abi::Bulk,
    ) -> Result<()> {
        let (session, layout) = (self.session, &self.session.state.layout);
        if layout.may_fill_card && bytes >= OPEN_GRID_FROM {
            // Blocks that wait for nobody need not all be resident, so each tile gets its own.
            let job = abi::Bulk { warm_bytes: 0, ..job(session.call(0)) };
            session.meet()?;
            session.launch(kernel, Launch::new(tiles as u32, BULK_THREADS), job)?;
            return session.meet();
        }
        let shape = Launch::new(tiles.min(layout.bulk_blocks) as u32, BULK_THREADS);
        session.launch_in_steps(kernel, shape, ARRIVE | AWAIT | LEAVE, job)
    }
}
