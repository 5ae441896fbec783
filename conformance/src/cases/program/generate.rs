//! Drawing a program from a seed.
//!
//! Work goes on random streams. A wait is added only where two pieces conflict and nothing orders them yet,
//! so a backend that loses any wait can change the result.

use fastrand::Rng;

use super::plan::{Action, Exchange, Number, Operation, Program, Space, Span, Work};

/// How large a program is, and what it may use besides copies, fills and events.
#[derive(Clone, Default)]
pub struct Shape {
    /// With two or more, it uses symmetric buffers and collectives.
    pub ranks: usize,
    pub streams: usize,
    pub len: usize,
    pub actions: usize,
    pub kernels: bool,
    pub graphs: bool,
    pub holds: bool,
    pub puts: bool,
}

/// For each stream, how many of its pieces of work come before some point.
type Clock = Vec<usize>;

struct BufferState {
    space: Space,
    live: bool,
    written: Clock,
    used: Clock,
}

struct Generator<'a> {
    rng: Rng,
    shape: &'a Shape,
    actions: Vec<Action>,
    clocks: Vec<Clock>,
    events: Vec<Clock>,
    buffers: Vec<BufferState>,
    graphs: Vec<Vec<Work>>,
}

pub fn program(rng: Rng, shape: &Shape) -> Program {
    let clocks = vec![vec![0; shape.streams]; shape.streams];
    let mut generator =
        Generator { rng, shape, clocks, actions: vec![], events: vec![], buffers: vec![], graphs: vec![] };
    let third = if shape.ranks > 1 { Space::Symmetric } else { Space::Device };
    for space in [Space::Device, Space::Device, Space::Pinned, Space::Pinned, third, third, third] {
        generator.allocate(space);
    }
    (0..shape.actions).for_each(|_| generator.act());
    generator.live(|_| true).into_iter().for_each(|buffer| generator.check(buffer));
    Program { streams: shape.streams, len: shape.len, actions: generator.actions }
}

impl Generator<'_> {
    fn act(&mut self) {
        let stream = self.stream();
        match self.rng.u32(0..100) {
            0..5 => {
                let buffer = self.pick(|_| true, None);
                self.check(buffer);
            }
            5..10 => {
                let buffer = self.pick(|space| space != Space::Symmetric, None);
                self.buffers[buffer].live = false;
                self.actions.push(Action::Drop { buffer });
                self.allocate(self.buffers[buffer].space);
            }
            10..18 => drop(self.record(stream)),
            18..22 if self.shape.holds => self.actions.push(Action::Hold { stream }),
            22..26 if self.shape.graphs => {
                let work: Vec<_> = (0..self.rng.usize(1..5)).flat_map(|_| self.work(true)).collect();
                self.graphs.push(work.clone());
                self.actions.push(Action::Capture { stream, work });
            }
            26..38 if !self.graphs.is_empty() => {
                let graph = self.rng.usize(..self.graphs.len());
                self.order(stream, &self.graphs[graph].clone());
                self.actions.push(Action::Replay { stream, graph });
            }
            _ => {
                let work = self.work(false);
                self.queue(stream, work);
            }
        }
    }

    fn stream(&mut self) -> usize {
        self.rng.usize(..self.shape.streams)
    }

    fn live(&self, suits: impl Fn(Space) -> bool) -> Vec<usize> {
        (0..self.buffers.len()).filter(|&at| self.buffers[at].live && suits(self.buffers[at].space)).collect()
    }

    fn pick(&mut self, suits: impl Fn(Space) -> bool, except: Option<usize>) -> usize {
        let mut choices = self.live(suits);
        choices.retain(|&buffer| Some(buffer) != except);
        choices[self.rng.usize(..choices.len())]
    }

    fn allocate(&mut self, space: Space) {
        let (stream, buffer, never) = (self.stream(), self.buffers.len(), vec![0; self.shape.streams]);
        self.buffers.push(BufferState { space, live: true, written: never.clone(), used: never });
        self.actions.push(Action::Allocate { stream, space });
        let write = self.write(Span { buffer, range: 0..self.shape.len }, Number::U32);
        self.queue(stream, vec![write]);
    }

    fn write(&mut self, to: Span, number: Number) -> Work {
        Work { operation: Operation::Write { key: self.rng.u64(..), number }, to, from: None }
    }

    /// Each doubling of the length is as likely as the next.
    fn length(&mut self, most: usize) -> usize {
        let limit = most >> self.rng.u32(0..most.ilog2().max(1));
        self.rng.usize(limit / 2..=limit)
    }

    fn span(&mut self, buffer: usize, len: usize) -> Span {
        let start = self.rng.usize(..=self.shape.len - len);
        // Half are aligned, as fast paths need.
        let start = if self.rng.bool() { start / 4 * 4 } else { start };
        Span { buffer, range: start..start + len }
    }

    fn work(&mut self, captured: bool) -> Vec<Work> {
        if self.shape.ranks > 1 && self.rng.u32(0..4) > 0 {
            return if self.shape.puts && self.rng.u32(0..3) == 0 {
                self.put(captured)
            } else {
                self.collective()
            };
        }
        let (len, buffer) = (self.length(self.shape.len), self.pick(|_| true, None));
        let to = self.span(buffer, len);
        vec![match self.rng.u32(0..10) {
            0 => Work { operation: Operation::Fill(self.rng.u32(..)), to, from: None },
            1 => self.write(to, Number::U32),
            2..5 if self.shape.kernels => {
                Work { operation: Operation::Step(self.rng.u32(..)), to, from: None }
            }
            _ => {
                let source = self.pick(|_| true, Some(buffer));
                Work { operation: Operation::Copy, to, from: Some(self.span(source, len)) }
            }
        }]
    }

    fn put(&mut self, captured: bool) -> Vec<Work> {
        let (len, to) = (self.length(self.shape.len), self.pick(|space| space == Space::Symmetric, None));
        let from = self.pick(|space| space != Space::Pinned, Some(to));
        // A graph would freeze the value that a signal is compared with.
        let operation = Operation::Put {
            shift: self.rng.usize(..self.shape.ranks),
            signalled: !captured && self.rng.bool(),
        };
        vec![Work { operation, to: self.span(to, len), from: Some(self.span(from, len)) }]
    }

    fn collective(&mut self) -> Vec<Work> {
        let ranks = self.shape.ranks;
        let (len, root) = (self.length(self.shape.len), self.rng.usize(..ranks));
        let (piece, number) = (len / ranks, [Number::U32, Number::F32, Number::TwoBf16][self.rng.usize(..3)]);
        let (exchange, to_len, from_len, can_be_in_place) = match self.rng.u32(0..9) {
            0..3 => (Exchange::AllReduce(number), len, len, true),
            3 => (Exchange::ReduceScatter(number), piece, piece * ranks, false),
            4 => (Exchange::Reduce { number, root }, len, len, true),
            5 => (Exchange::AllGather, piece * ranks, piece, false),
            6 => (Exchange::Broadcast { root }, len, len, true),
            7 => (Exchange::AllToAll, piece * ranks, piece * ranks, true),
            _ => (Exchange::SendReceive { shift: root }, len, len, false),
        };
        let output = self.pick(|space| space != Space::Pinned, None);
        let input = self.pick(|space| space != Space::Pinned, Some(output));
        let to = self.span(output, to_len);
        let from = (!can_be_in_place || self.rng.bool()).then(|| self.span(input, from_len));
        let mut work = Vec::new();
        // New input is exact in its type, and keeps the ranks' buffers from becoming all alike.
        if number != Number::U32 || self.rng.bool() {
            work.push(self.write(from.clone().unwrap_or(to.clone()), number));
        }
        work.push(Work { operation: Operation::Collective(exchange), to, from });
        work
    }

    fn queue(&mut self, stream: usize, work: Vec<Work>) {
        self.order(stream, &work);
        self.actions.push(Action::Queue { stream, work });
    }

    fn check(&mut self, buffer: usize) {
        let stream = self.stream();
        self.access(stream, &[], &[buffer]);
        self.actions.push(Action::Check { stream, buffer });
    }

    fn order(&mut self, stream: usize, work: &[Work]) {
        let written: Vec<_> = work.iter().map(|work| work.to.buffer).collect();
        let read: Vec<_> = work.iter().filter_map(|work| Some(work.from.as_ref()?.buffer)).collect();
        self.access(stream, &written, &read);
    }

    /// Puts the stream's next piece of work after all that conflicts with it.
    fn access(&mut self, stream: usize, written: &[usize], read: &[usize]) {
        let uses = written.iter().map(|&buffer| self.buffers[buffer].used.clone());
        let conflicts: Vec<_> =
            uses.chain(read.iter().map(|&buffer| self.buffers[buffer].written.clone())).collect();
        for (other, count) in conflicts.into_iter().flat_map(|clock| clock.into_iter().enumerate()) {
            if self.clocks[stream][other] < count {
                // The oldest event that will do, which may be of a third stream.
                let known = self.events.iter().position(|event| event[other] >= count);
                let event = known.unwrap_or_else(|| self.record(other));
                self.clocks[stream]
                    .iter_mut()
                    .zip(&self.events[event])
                    .for_each(|(own, &seen)| *own = seen.max(*own));
                self.actions.push(Action::Wait { stream, event });
            }
        }
        self.clocks[stream][stream] += 1;
        let now = self.clocks[stream][stream];
        written.iter().for_each(|&buffer| self.buffers[buffer].written[stream] = now);
        written.iter().chain(read).for_each(|&buffer| self.buffers[buffer].used[stream] = now);
    }

    fn record(&mut self, stream: usize) -> usize {
        self.events.push(self.clocks[stream].clone());
        self.actions.push(Action::Record { stream });
        self.events.len() - 1
    }
}
