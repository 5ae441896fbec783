//! All-gather and all-to-all by the copy engines, which leaves the multiprocessors to other work.

use symgpu_hal::{AsView, Error, ErrorKind, Result};
use symgpu_team::DmaQueues;

use super::direct::{Area, GRAIN, copy_here};
use super::request::Request;
use super::route::Enqueue;
use super::session::Session;
use super::state::State;
use super::{Choice, Collective};

pub struct Dma;

pub fn queues(state: &State) -> Result<&DmaQueues> {
    state.dma.as_ref().ok_or_else(|| {
        Error::new(
            ErrorKind::InvalidState,
            "this communicator has no DMA queues; make it with CommunicatorOptions::dma",
        )
    })
}

impl Enqueue for Dma {
    fn enqueue(&self, session: &Session<'_>, request: &Request<'_>, _: Choice) -> Result<()> {
        let (state, stream) = (session.state, session.stream);
        let (queues, rank, ranks) = (queues(state)?, state.team.rank(), state.team.size());
        let output = Area::of(session, request.output, request.piece);
        let is_staged =
            output.peer_offsets == 0 || (request.in_place && request.collective == Collective::AllToAll);
        let round =
            if is_staged { state.layout.staging_bytes() / ranks / GRAIN * GRAIN } else { request.piece };
        let target = if is_staged { state.scratch.view() } else { request.output };
        for offset in (0..request.piece).step_by(round) {
            let bytes = round.min(request.piece - offset);
            let to = target.slice(rank * round..rank * round + bytes)?;
            session.barrier()?;
            queues.wait(&stream.record()?)?;
            // Ranks start at different peers, so that they do not all crowd one link.
            for peer in (1..=ranks).map(|step| (rank + step) % ranks) {
                let start = peer % request.input_pieces() * request.piece + offset;
                let from = request.input.slice(start..start + bytes)?;
                if peer != rank || from.address() != to.address() {
                    queues.queue(peer, 0)?.put(&to, &from)?;
                }
            }
            stream.wait(&queues.record()?)?;
            session.barrier()?;
            if is_staged {
                copy_here(session, output.advanced(offset), Area::scratch(session, round), ranks, bytes)?;
            }
        }
        Ok(())
    }
}
