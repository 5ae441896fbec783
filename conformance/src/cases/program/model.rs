//! What a program computes when each piece of work runs on all ranks at once, one after another.

use super::plan::{Exchange, Number, Operation, Span, Work};
use crate::cases::kernel::probes::Step;

/// For each buffer, each rank's elements.
pub struct Model {
    ranks: usize,
    buffers: Vec<Vec<Vec<u32>>>,
}

impl Model {
    pub fn new(ranks: usize) -> Self {
        Self { ranks, buffers: Vec::new() }
    }

    pub fn allocate(&mut self, len: usize) {
        self.buffers.push(vec![vec![0; len]; self.ranks]);
    }

    pub fn elements(&self, buffer: usize, rank: usize) -> &[u32] {
        &self.buffers[buffer][rank]
    }

    pub fn apply(&mut self, work: &Work) {
        let results = match work.operation {
            // Summing once keeps the model from taking most of a soak's time.
            Operation::Collective(Exchange::AllReduce(_)) => vec![self.result(work, 0); self.ranks],
            _ => (0..self.ranks).map(|rank| self.result(work, rank)).collect(),
        };
        for (elements, result) in self.buffers[work.to.buffer].iter_mut().zip(results) {
            elements[work.to.range.clone()].copy_from_slice(&result);
        }
    }

    fn result(&self, work: &Work, rank: usize) -> Vec<u32> {
        let (ranks, len) = (self.ranks, work.to.range.len());
        let read = |span: &Span, rank: usize| &self.buffers[span.buffer][rank][span.range.clone()];
        let input = |rank| read(work.from.as_ref().unwrap_or(&work.to), rank);
        let sum = |number: Number, start: usize| {
            let mut total = input(0)[start..start + len].to_vec();
            for other in 1..ranks {
                total.iter_mut().zip(&input(other)[start..]).for_each(|(a, &b)| *a = number.add(*a, b));
            }
            total
        };
        let pieces = |start: usize| {
            (0..ranks).map(|from| &input(from)[start..start + len / ranks]).collect::<Vec<_>>().concat()
        };
        match work.operation {
            Operation::Fill(value) => vec![value; len],
            Operation::Write { key, number } => number.values(key, rank, len),
            Operation::Copy => input(rank).to_vec(),
            Operation::Step(addend) => Step::model(input(rank), [addend]),
            Operation::Put { shift, .. } | Operation::Collective(Exchange::SendReceive { shift }) => {
                input((rank + ranks - shift) % ranks).to_vec()
            }
            Operation::Collective(Exchange::AllReduce(number)) => sum(number, 0),
            Operation::Collective(Exchange::ReduceScatter(number)) => sum(number, rank * len),
            Operation::Collective(Exchange::Reduce { number, root }) if rank == root => sum(number, 0),
            Operation::Collective(Exchange::Reduce { .. }) => read(&work.to, rank).to_vec(),
            Operation::Collective(Exchange::AllGather) => pieces(0),
            Operation::Collective(Exchange::Broadcast { root }) => input(root).to_vec(),
            Operation::Collective(Exchange::AllToAll) => pieces(rank * (len / ranks)),
        }
    }
}
