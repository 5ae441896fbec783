//! Small messages, sent as packets to the peers' mailboxes.

use std::ops::Range;

use symgpu_hal::{Launch, Result};

use super::abi::{self, ARRIVE, AWAIT, MAILBOX_SLOTS, PAIR_BYTES, QUICK_RANKS};
use super::request::Request;
use super::route::Enqueue;
use super::session::Session;
use super::state::fast_sum;

/// Fewer packets than this do not pay for a block of their own.
const LEAST_BLOCK_SLOTS: usize = 128;

pub struct Packets;

/// One launch's share of the pieces.
struct Round {
    send: abi::Pieces,
    receive: abi::Pieces,
    bytes: usize,
    blocks: u32,
    block_slots: usize,
}

impl Enqueue for Packets {
    fn enqueue(&self, session: &Session<'_>, request: &Request<'_>) -> Result<()> {
        let state = session.state;
        let pieces =
            |buffer: u64, strided: bool, takes_part: Range<usize>, peers: Range<usize>| abi::Pieces {
                buffer,
                stride: if strided { request.piece as u64 } else { 0 },
                first: peers.start as u32,
                count: if takes_part.contains(&state.team.rank()) { peers.len() as u32 } else { 0 },
            };
        // An empty message gets a round too, which finds a rank whose own is not empty.
        for offset in (0..request.piece.max(1)).step_by(state.layout.packet_capacity()) {
            let bytes = state.layout.packet_capacity().min(request.piece - offset);
            let slots = bytes.div_ceil(PAIR_BYTES).max(1);
            let least = slots.min(LEAST_BLOCK_SLOTS);
            let block_slots = slots.div_ceil(state.layout.packet_blocks).max(least).next_power_of_two();
            let (input, output) =
                (request.input.address() + offset as u64, request.output.address() + offset as u64);
            let round = Round {
                send: pieces(input, request.collective.scatters(), request.senders(), request.receivers()),
                receive: pieces(output, request.collective.gathers(), request.receivers(), request.senders()),
                bytes,
                blocks: slots.div_ceil(block_slots) as u32,
                block_slots,
            };
            round.enqueue(session, request)?;
        }
        Ok(())
    }
}

impl Round {
    fn enqueue(&self, session: &Session<'_>, request: &Request<'_>) -> Result<()> {
        let (state, kernels) = (session.state, &session.state.kernels);
        let quick = match request.elements.reduction.map(fast_sum) {
            None => Some(&kernels.quick_copy),
            Some(None) => None,
            Some(Some(sum)) if request.collective.scatters() => Some(&kernels.quick_scatter[sum]),
            Some(Some(sum)) => Some(&kernels.quick_sum[sum]),
        };
        if let Some(kernel) = quick.filter(|_| state.team.may_spin() && self.is_regular(state.layout.ranks)) {
            let mask = |pieces: &abi::Pieces| ((1 << pieces.count) - 1) << pieces.first;
            let job = abi::Quick {
                call: session.call(ARRIVE | AWAIT),
                mailboxes: state.mailboxes(),
                input: self.send.buffer,
                output: self.receive.buffer,
                input_stride: self.send.stride as u32,
                output_stride: self.receive.stride as u32,
                send_to: mask(&self.send),
                receive_from: mask(&self.receive),
                slots: (self.bytes / PAIR_BYTES) as u32,
                block_slots: self.block_slots as u32,
                reduction: session.reduction(request),
                padding: 0,
                distances: state.near_distances,
            };
            return session.launch(kernel, self.shape(session, 1), job);
        }
        let kernel =
            if request.elements.reduction.is_some() { &kernels.small_reduce } else { &kernels.small_copy };
        let crews = (MAILBOX_SLOTS / self.block_slots).min(state.layout.ranks);
        session.launch_in_steps(kernel, self.shape(session, crews), ARRIVE | AWAIT, |call| abi::Small {
            call,
            mailboxes: state.mailboxes(),
            send: self.send,
            receive: self.receive,
            bytes: self.bytes as u32,
            slot_bits: self.block_slots.ilog2() as u16,
            crews: crews as u16,
            reduction: session.reduction(request),
            padding: 0,
        })
    }

    /// Whether the quick kernels can do it.
    fn is_regular(&self, ranks: usize) -> bool {
        let strides = self.send.stride | self.receive.stride;
        let bits = self.send.buffer | self.receive.buffer | strides | self.bytes as u64;
        ranks <= QUICK_RANKS && bits.is_multiple_of(PAIR_BYTES as u64) && strides < 1 << 28
    }

    /// Whole warps for the data, and one more to greet the peers.
    fn shape(&self, session: &Session<'_>, crews: usize) -> Launch {
        let warp = session.state.team.device().info().warp_size;
        Launch::new(self.blocks, ((self.block_slots * crews) as u32).next_multiple_of(warp) + warp)
    }
}
