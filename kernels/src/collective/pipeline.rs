//! Large messages in ordinary buffers: one launch that moves them through scratch memory, step by step.
//!
//! `device/collective/pipeline.cuh` describes the stages. This file says which ranks take part in each.

use bytemuck::Zeroable;
use symgpu_hal::{Kernel, Launch, Result};

use super::abi::{self, ARRIVE, AWAIT, BARRIER_THREADS, PIPELINE_SLOTS, TASK_DEPTH, TILE_THREADS};
use super::direct::GRAIN;
use super::request::Request;
use super::session::Session;
use super::{Choice, Collective};

/// One rank's part in a pipelined collective.
pub struct Pipeline<'a> {
    session: &'a Session<'a>,
    request: &'a Request<'a>,
    /// The slices and the geometry. The stages are still empty.
    job: abi::Pipeline,
    blocks: usize,
    scratch: abi::Symmetric,
    cell_bytes: usize,
}

/// The memory that a pipeline runs through.
#[derive(Clone, Copy)]
pub struct Scratch {
    pub handle: abi::Symmetric,
    pub bytes: usize,
    pub cells: usize,
}

/// A bit for each of `ranks` ranks.
fn all(ranks: usize) -> u64 {
    u64::MAX >> (64 - ranks)
}

impl<'a> Pipeline<'a> {
    /// Through the peers' addresses. If `sliced`, each rank does a slice of the one piece for all.
    pub fn over_peers(
        session: &Session<'_>,
        request: &Request<'_>,
        choice: Choice,
        sliced: bool,
    ) -> Result<()> {
        let (state, collective) = (session.state, request.collective);
        let (layout, rank) = (&state.layout, state.team.rank());
        let (own, root, everyone) = (1 << rank, 1 << request.root, all(layout.ranks));
        // The root owns no slice, so that its link carries the message only once.
        let owners = match collective {
            Collective::Broadcast | Collective::Reduce if sliced => everyone & !root,
            Collective::Reduce => root,
            _ => everyone,
        };
        let handle = state.scratch_handle.advanced(layout.transfer_bytes);
        let scratch = Scratch { handle, bytes: layout.pipeline_bytes, cells: layout.ranks };
        let pipeline = Pipeline::new(session, request, choice, scratch, owners, sliced);
        // Peers write to the cell with their own number.
        let mut job = abi::Pipeline { send_cells: pipeline.cell_on_each_rank(rank), ..pipeline.job };
        let own_cells =
            abi::Addresses { stride: pipeline.cell_bytes as u64, ..pipeline.cell_on_each_rank(0) };
        let copies_own = if request.in_place { 0 } else { own };
        match collective {
            Collective::AllGather => {
                (job.sends, job.takes, job.keeps) = (own, everyone & !own | copies_own, own);
                job.take_cells = own_cells;
            }
            Collective::AllToAll => {
                (job.sends, job.takes, job.keeps) = (everyone & !own, everyone & !own | copies_own, own);
                job.take_cells = pipeline.local_cells(0);
            }
            Collective::Broadcast => {
                let slices = if sliced { owners } else { own };
                if own == root {
                    (job.sends, job.keeps) = (owners & !own, slices);
                }
                job.takes = if own == root && request.in_place { 0 } else { slices };
                job.take_cells = pipeline.cell_on_each_rank(request.root);
            }
            _ => {
                let is_receiver = request.receivers().contains(&rank);
                job.sends = owners & !own;
                // With two hops the first has memory of its own, and so needs no barrier before it.
                let first_hop = if sliced { layout.pipeline_bytes as u64 } else { 0 };
                job.send_cells.base += first_hop;
                if owners & own != 0 {
                    job.reduce_cells = pipeline.local_cells(0);
                    job.reduce_cells.base += first_hop;
                    job.result = if is_receiver {
                        request.output.address() + rank as u64 * job.output_stride
                    } else {
                        0
                    };
                }
                if sliced {
                    (job.hops, job.call.steps, job.result_cell) = (2, 0, pipeline.local_cells(rank).base);
                    (job.takes, job.take_cells) = (if is_receiver { owners & !own } else { 0 }, own_cells);
                }
            }
        }
        pipeline.launch(state.kernels.pipeline.get(request.elements.reduction), job)
    }

    /// Through the switch. `multicast` is the multicast address of `scratch`, which has two cells for each rank.
    pub fn over_multicast(
        session: &Session<'_>,
        request: &Request<'_>,
        choice: Choice,
        kernel: &Kernel,
        (scratch, multicast): (Scratch, u64),
    ) -> Result<()> {
        let (collective, ranks, rank) =
            (request.collective, session.state.layout.ranks, session.state.team.rank());
        let (own, everyone) = (1 << rank, all(ranks));
        let (owners, cells) = match collective {
            Collective::Broadcast => (1 << request.root, 1),
            Collective::AllReduce => (everyone, scratch.cells),
            _ => (everyone, ranks),
        };
        let sliced = collective == Collective::AllReduce;
        let pipeline = Pipeline::new(session, request, choice, Scratch { cells, ..scratch }, owners, sliced);
        let in_every_copy = |cell: usize| multicast + (cell * pipeline.cell_bytes) as u64;
        let mut job = pipeline.job;
        if request.elements.reduction.is_none() {
            let cells = abi::Addresses {
                stride: if cells == 1 { 0 } else { pipeline.cell_bytes as u64 },
                ..pipeline.local_cells(0)
            };
            (job.sends, job.send_cells) = (owners & own, abi::Addresses { base: in_every_copy(0), ..cells });
            (job.takes, job.take_cells) = (if request.in_place { owners & !own } else { owners }, cells);
            job.keeps = own;
        } else {
            (job.sends, job.send_cells) = (everyone, pipeline.local_cells(0));
            (job.reduce_cells, job.multicast_cell) = (pipeline.cell_on_each_rank(rank), in_every_copy(rank));
            if sliced {
                (job.hops, job.result_cell) = (2, in_every_copy(ranks + rank));
                (job.takes, job.take_cells) = (everyone, pipeline.local_cells(ranks));
            } else {
                job.result = request.output.address();
            }
        }
        pipeline.launch(kernel, job)
    }

    /// Cuts the message into the owners' slices, and those into chunks.
    fn new(
        session: &'a Session<'a>,
        request: &'a Request<'a>,
        choice: Choice,
        scratch: Scratch,
        owners: u64,
        sliced: bool,
    ) -> Self {
        let (layout, piece) = (&session.state.layout, request.piece);
        let slices = owners.count_ones() as usize;
        let slice = if sliced { piece.div_ceil(slices).next_multiple_of(GRAIN) } else { piece };
        let stride = |pieces: usize| if sliced || pieces > 1 { slice } else { 0 };
        let (input_stride, output_stride) = (stride(request.input_pieces()), stride(request.output_pieces()));

        let chunks_fit = scratch.bytes / (scratch.cells * PIPELINE_SLOTS);
        let blocks = choice.blocks_within(layout.blocks.min(chunks_fit / layout.least_chunk()));
        let longest =
            (choice.step_bytes as usize / slices).min(chunks_fit / blocks).max(layout.least_chunk());
        let chunk =
            slice.div_ceil(blocks).next_power_of_two().clamp(layout.least_chunk(), 1 << longest.ilog2());
        let blocks = blocks.min(slice.div_ceil(chunk));
        let job = abi::Pipeline {
            call: session.call(ARRIVE | AWAIT),
            input: request.input.address(),
            owners,
            input_stride: input_stride as u64,
            output_stride: output_stride as u64,
            slice_bytes: slice as u64,
            end: request.input.len().max(request.output.len()) as u64,
            chunk_bits: chunk.ilog2(),
            hops: 1,
            reduction: session.reduction(request),
            ..Zeroable::zeroed()
        };
        Self {
            session,
            request,
            job,
            blocks,
            scratch: scratch.handle,
            cell_bytes: blocks * PIPELINE_SLOTS * chunk,
        }
    }

    /// This rank's cells, from `first` on.
    fn local_cells(&self, first: usize) -> abi::Addresses {
        let base = self.scratch.advanced(first * self.cell_bytes).local;
        abi::Addresses { base, stride: self.cell_bytes as u64, ..Zeroable::zeroed() }
    }

    fn cell_on_each_rank(&self, cell: usize) -> abi::Addresses {
        abi::Addresses { peer_offsets: self.scratch.peer_offsets, stride: 0, ..self.local_cells(cell) }
    }

    fn launch(&self, kernel: &Kernel, job: abi::Pipeline) -> Result<()> {
        let layout = &self.session.state.layout;
        // A warp for each task of a tick, and two more for the barrier.
        let reduces = if self.request.elements.reduction.is_some() { TASK_DEPTH } else { 0 };
        let copies = (job.sends.count_ones() + job.takes.count_ones()) as usize;
        let tasks = (copies + reduces) * ((1 << job.chunk_bits) / layout.least_chunk());
        let threads = ((tasks + 2) * layout.hardware.warp_size).min(TILE_THREADS as usize) as u32;
        self.session.launch(kernel, Launch::new(self.blocks as u32, threads.max(BARRIER_THREADS)), job)
    }
}
