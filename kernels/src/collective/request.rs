//! One checked call of a collective in which every rank has pieces of the same length.

use std::ops::Range;

use symgpu_hal::{Error, Pod, Result, View};
use symgpu_team::Team;

use super::{Algorithm, Collective, ReduceAs};

/// Who sends what to whom.
impl Collective {
    /// The input has a piece for each rank.
    pub(super) fn scatters(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::AllToAll)
    }

    /// The output has a piece from each rank.
    pub(super) fn gathers(self) -> bool {
        matches!(self, Self::AllGather | Self::AllToAll)
    }

    /// Peers may read the input.
    pub(super) fn shares_input(self) -> bool {
        !self.gathers()
    }

    /// Peers may write the output.
    pub(super) fn shares_output(self) -> bool {
        self != Self::ReduceScatter
    }
}

/// What the elements of a call are.
#[derive(Clone, Copy)]
pub struct Elements {
    pub size: usize,
    pub reduction: Option<ReduceAs>,
}

impl Elements {
    pub fn moved<T>() -> Self {
        Self { size: size_of::<T>(), reduction: None }
    }

    pub fn reduced(reduction: ReduceAs) -> Self {
        Self { size: reduction.data_type.size(), reduction: Some(reduction) }
    }

    fn count(self, bytes: usize) -> usize {
        bytes / self.size.max(1)
    }
}

pub struct Request<'a> {
    pub collective: Collective,
    pub elements: Elements,
    pub input: View<'a, u8>,
    pub output: View<'a, u8>,
    pub in_place: bool,
    /// Zero where there is none.
    pub root: usize,
    /// The bytes of one piece.
    pub piece: usize,
    ranks: usize,
}

/// A call's buffers, as the caller gave them.
pub enum Buffers<'a> {
    Apart { output: View<'a, u8>, input: View<'a, u8> },
    InPlace(View<'a, u8>),
}

impl<'a> Buffers<'a> {
    pub fn apart<T: Pod>(output: View<'a, T>, input: View<'a, T>) -> Self {
        Self::Apart { output: output.as_bytes(), input: input.as_bytes() }
    }

    pub fn in_place<T: Pod>(buffer: View<'a, T>) -> Self {
        Self::InPlace(buffer.as_bytes())
    }
}

impl<'a> Request<'a> {
    pub fn new(
        collective: Collective,
        elements: Elements,
        buffers: Buffers<'a>,
        root: usize,
        (rank, ranks): (usize, usize),
    ) -> Result<Self> {
        if root >= ranks {
            return Err(Error::invalid(format!("the root is rank {root}; give a rank below {ranks}")));
        }
        let (scatters, gathers) = (collective.scatters(), collective.gathers());
        let whole = match buffers {
            Buffers::Apart { output, .. } if gathers => output,
            Buffers::Apart { input: whole, .. } | Buffers::InPlace(whole) => whole,
        };
        let pieces = if scatters || gathers { ranks } else { 1 };
        if !whole.len().is_multiple_of(elements.size.max(1)) {
            let (bytes, size) = (whole.len(), elements.size);
            return Err(Error::invalid(format!("{bytes} bytes are not whole elements of {size} bytes")));
        }
        let count = elements.count(whole.len());
        if !count.is_multiple_of(pieces) {
            let remedy = match buffers {
                Buffers::Apart { .. } if !scatters => {
                    format!("make the output {ranks} times as long as the input")
                }
                _ => format!("pad the buffer to a multiple of {ranks}"),
            };
            return Err(Error::invalid(format!(
                "{count} elements do not divide among {ranks} ranks; {remedy}"
            )));
        }
        let piece = whole.len() / pieces;
        let (output, input, in_place) = match buffers {
            Buffers::Apart { output, input } => (output, input, false),
            Buffers::InPlace(_) if scatters == gathers => (whole, whole, true),
            Buffers::InPlace(_) => {
                let own = whole.slice(rank * piece..(rank + 1) * piece)?;
                if scatters { (own, whole, true) } else { (whole, own, true) }
            }
        };
        let request = Self { collective, elements, input, output, in_place, root, piece, ranks };
        let (input_bytes, output_bytes) = (request.input_pieces() * piece, request.output_pieces() * piece);
        if (input.len(), output.len()) != (input_bytes, output_bytes) {
            let [has_in, has_out, needs_in, needs_out] =
                [input.len(), output.len(), input_bytes, output_bytes].map(|bytes| elements.count(bytes));
            return Err(Error::invalid(format!(
                "the input has {has_in} elements and the output {has_out}; with {ranks} ranks, \
                 an input of {needs_in} goes with an output of {needs_out}"
            )));
        }
        if !in_place {
            refuse_overlap(output, input)?;
        }
        Ok(request)
    }

    pub fn input_pieces(&self) -> usize {
        if self.collective.scatters() { self.ranks } else { 1 }
    }

    pub fn output_pieces(&self) -> usize {
        if self.collective.gathers() { self.ranks } else { 1 }
    }

    /// The ranks whose input counts.
    pub fn senders(&self) -> Range<usize> {
        self.all_or_root(Collective::Broadcast)
    }

    /// The ranks whose output is written.
    pub fn receivers(&self) -> Range<usize> {
        self.all_or_root(Collective::Reduce)
    }

    pub fn signature(&self, team: &Team, algorithm: Algorithm) -> Signature {
        let Self { collective, elements, root, piece: bytes, .. } = *self;
        // Small messages could do without, but a program that works at one size should work at all sizes.
        let place = |view: View<'_, u8>, is_shared: bool| {
            team.locate(view).filter(|_| is_shared && bytes > 0).map_or(0, |located| located.id + 1)
        };
        let (input, output) =
            (place(self.input, collective.shares_input()), place(self.output, collective.shares_output()));
        let swaps = collective == Collective::AllToAll && self.in_place && output != 0;
        Signature { collective, elements, root, bytes, algorithm, buffers: [input, output, swaps.into()] }
    }

    fn all_or_root(&self, rooted: Collective) -> Range<usize> {
        if self.collective == rooted { self.root..self.root + 1 } else { 0..self.ranks }
    }
}

pub fn refuse_overlap(output: View<'_, u8>, input: View<'_, u8>) -> Result<()> {
    if output.overlaps(&input) {
        return Err(Error::invalid(
            "the input and the output overlap; use separate buffers, or work in place",
        ));
    }
    Ok(())
}

/// What the ranks of a call must agree on. Kernels compare it as one word, whose fields `agree` in
/// `device/collective/call.cuh` knows.
pub struct Signature {
    pub collective: Collective,
    pub elements: Elements,
    pub root: usize,
    pub bytes: usize,
    pub algorithm: Algorithm,
    /// Whatever else decides which memory a peer touches.
    pub buffers: [u64; 3],
}

impl Signature {
    pub fn word(&self) -> u64 {
        /// The greatest prime that fits the field.
        const COUNT_MODULUS: u64 = (1 << 22) - 3;
        const MOVED_TYPES: u64 = 10;
        let (data_type, operation) = match self.elements.reduction {
            Some(ReduceAs { reduce, data_type }) => (data_type as u64, reduce as u64),
            None => (MOVED_TYPES + u64::from(self.elements.size.trailing_zeros().min(5)), 0),
        };
        let mix = |hash: u64, value: u64| (hash.rotate_left(29) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let buffers = self.buffers.into_iter().chain([0]).fold(mix(0, self.bytes as u64), mix);
        (self.collective as u64) << 60
            | data_type << 56
            | operation << 53
            | (self.root as u64) << 47
            | (self.bytes as u64 % COUNT_MODULUS) << 25
            | (self.algorithm as u64) << 22
            | buffers >> 44 << 2
    }
}
