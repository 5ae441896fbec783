//! Running a program on the backend, beside the model.

use std::cell::Cell;

use super::generate::Shape;
use super::model::Model;
use super::plan::{Action, Exchange, Number, Operation, Program, Space, Work};
use crate::author::*;
use crate::cases::kernel::probes::Step;

/// What one rank keeps from program to program.
pub struct Machine<'a> {
    cx: &'a Context,
    step: Option<Step>,
    peers: Option<Peers>,
}

struct Peers {
    communicator: Communicator,
    /// A word for each stream and sender, so that its values arrive in order.
    signals: SymmetricBuffer<u64>,
    puts: Cell<u64>,
}

type Storage = Option<Box<dyn AsViewMut<u32>>>;

impl<'a> Machine<'a> {
    pub fn new(cx: &'a Context, shape: &Shape, team: Option<&Team>) -> Result<Self> {
        let step = shape.kernels.then(|| Step::load(cx.device())).transpose()?;
        let peers = team.map(|team| -> Result<_> {
            let signals = team.zeros(shape.streams * team.size())?;
            Ok(Peers { communicator: Communicator::new(team)?, signals, puts: Cell::new(0) })
        });
        Ok(Self { cx, step, peers: peers.transpose()? })
    }

    /// Returns how many collectives it ran.
    pub fn run(&self, program: &Program) -> Verdict<usize> {
        let (rank, ranks) = self
            .peers
            .as_ref()
            .map_or((0, 1), |peers| (peers.communicator.rank(), peers.communicator.size()));
        let streams = (0..program.streams).map(|_| self.cx.stream()).collect::<Result<Vec<_>>>()?;
        let (mut model, mut collectives) = (Model::new(ranks), 0);
        let (mut buffers, mut events, mut graphs, mut holds) =
            (Vec::<Storage>::new(), vec![], vec![], vec![]);
        for (index, action) in program.actions.iter().enumerate() {
            let mut queued: &[Work] = &[];
            let mut act = || -> Verdict {
                match *action {
                    Action::Allocate { stream, space } => {
                        buffers.push(self.allocate(&streams[stream], space, program.len)?);
                        model.allocate(program.len);
                    }
                    Action::Drop { buffer } => buffers[buffer] = None,
                    Action::Queue { stream, ref work } => {
                        work.iter()
                            .try_for_each(|work| self.queue(&streams[stream], stream, &mut buffers, work))?;
                        queued = work;
                    }
                    Action::Capture { stream, ref work } => {
                        let body = |on: &Stream| {
                            work.iter().try_for_each(|work| self.queue(on, stream, &mut buffers, work))
                        };
                        // A team's programs make more graphs than graph.9 allows while a peer waits.
                        self.meet_when_idle(&streams)?;
                        graphs.push((streams[stream].capture(body)?, work));
                        self.meet_when_idle(&[])?;
                    }
                    Action::Replay { stream, graph } => {
                        streams[stream].replay(&graphs[graph].0)?;
                        queued = graphs[graph].1;
                    }
                    Action::Record { stream } => events.push(streams[stream].record()?),
                    Action::Wait { stream, event } => streams[stream].wait(&events[event])?,
                    Action::Hold { stream } => holds.push(Hold::new(&streams[stream])?),
                    Action::Check { stream, buffer } => {
                        holds.clear();
                        let view = buffers[buffer].as_ref().expect("only live buffers are used").view();
                        expect_same(&streams[stream].download(&view)?, model.elements(buffer, rank))?;
                    }
                }
                Ok(())
            };
            act().map_err(|stop| stop.within(format!("action {index}, {action:?}")))?;
            queued.iter().for_each(|work| model.apply(work));
            collectives +=
                queued.iter().filter(|work| matches!(work.operation, Operation::Collective(_))).count();
        }
        streams.iter().try_for_each(Stream::synchronize)?;
        Ok(collectives)
    }

    fn meet_when_idle(&self, streams: &[Stream]) -> Result<()> {
        let Some(peers) = &self.peers else { return Ok(()) };
        streams.iter().try_for_each(Stream::synchronize)?;
        peers.communicator.team().host_barrier()
    }

    fn peers(&self) -> &Peers {
        self.peers.as_ref().expect("only a team's program has peers")
    }

    fn allocate(&self, stream: &Stream, space: Space, len: usize) -> Result<Storage> {
        Ok(Some(match space {
            Space::Device => Box::new(stream.alloc(len)?),
            Space::Pinned => Box::new(stream.device().pinned(len)?),
            Space::Symmetric => Box::new(self.peers().communicator.team().alloc(len)?),
        }))
    }

    fn queue(&self, stream: &Stream, lane: usize, buffers: &mut [Storage], work: &Work) -> Result<()> {
        let (mut to, mut from) = (None, None);
        for (index, buffer) in buffers.iter_mut().enumerate() {
            let Some(buffer) = buffer else { continue };
            if index == work.to.buffer {
                to = Some(buffer.view_mut());
            } else if let Some(span) = work.from.as_ref().filter(|span| span.buffer == index) {
                from = Some(AsView::view(&**buffer).slice(span.range.clone())?);
            }
        }
        let mut whole = to.expect("only live buffers are used");
        let mut to = whole.slice_mut(work.to.range.clone())?;
        let source = || from.expect("this operation has a source");
        match work.operation {
            Operation::Fill(value) => stream.fill(&mut to, value),
            Operation::Write { key, number } => {
                let rank = self.peers.as_ref().map_or(0, |peers| peers.communicator.rank());
                stream.write(&mut to, &number.values(key, rank, work.to.range.len()))
            }
            Operation::Copy => stream.copy(&mut to, &source()),
            Operation::Step(addend) => {
                self.step.as_ref().expect("the shape has kernels").queue(stream, &mut to, addend)
            }
            Operation::Put { shift, signalled } => {
                self.peers().put(stream, lane, to, source(), shift, signalled)
            }
            Operation::Collective(exchange) => {
                let communicator = &self.peers().communicator;
                match exchange {
                    Exchange::AllReduce(number)
                    | Exchange::ReduceScatter(number)
                    | Exchange::Reduce { number, .. } => match number {
                        Number::U32 => collective::<u32>(communicator, stream, exchange, to, from),
                        Number::F32 => collective::<f32>(communicator, stream, exchange, to, from),
                        Number::TwoBf16 => collective::<bf16>(communicator, stream, exchange, to, from),
                    },
                    _ => collective::<u32>(communicator, stream, exchange, to, from),
                }
            }
        }
    }
}

impl Peers {
    fn put(
        &self,
        stream: &Stream,
        lane: usize,
        to: ViewMut<'_, u32>,
        from: View<'_, u32>,
        shift: usize,
        signalled: bool,
    ) -> Result<()> {
        let team = self.communicator.team();
        let (rank, ranks) = (team.rank(), team.size());
        let (receiver, sender) = ((rank + shift) % ranks, (rank + ranks - shift) % ranks);
        // After this, the receiver is done with what the put overwrites.
        team.barrier(stream)?;
        if !signalled {
            team.put(stream, &to, &from, receiver)?;
            return team.barrier(stream);
        }
        self.puts.update(|puts| puts + 1);
        let word = |sender: usize| self.signals.signal(lane * ranks + sender);
        team.put_signal(stream, &to, &from, word(rank)?, SignalOp::Set(self.puts.get()), receiver)?;
        team.wait_signal(stream, word(sender)?, Compare::AtLeast, self.puts.get())
    }
}

fn collective<T: Reducible>(
    communicator: &Communicator,
    stream: &Stream,
    exchange: Exchange,
    to: ViewMut<'_, u32>,
    from: Option<View<'_, u32>>,
) -> Result<()> {
    let (rank, ranks, to) = (communicator.rank(), communicator.size(), &mut to.cast::<T>()?);
    match (exchange, &from.map(View::cast::<T>).transpose()?) {
        (Exchange::AllReduce(_), Some(from)) => communicator.all_reduce(stream, to, from, Reduce::Sum),
        (Exchange::AllReduce(_), None) => communicator.all_reduce_in_place(stream, to, Reduce::Sum),
        (Exchange::Reduce { root, .. }, Some(from)) => {
            communicator.reduce(stream, to, from, Reduce::Sum, root)
        }
        (Exchange::Reduce { root, .. }, None) => communicator.reduce_in_place(stream, to, Reduce::Sum, root),
        (Exchange::Broadcast { root }, Some(from)) => communicator.broadcast(stream, to, from, root),
        (Exchange::Broadcast { root }, None) => communicator.broadcast_in_place(stream, to, root),
        (Exchange::AllToAll, Some(from)) => communicator.all_to_all(stream, to, from),
        (Exchange::AllToAll, None) => communicator.all_to_all_in_place(stream, to),
        (Exchange::ReduceScatter(_), Some(from)) => {
            communicator.reduce_scatter(stream, to, from, Reduce::Sum)
        }
        (Exchange::AllGather, Some(from)) => communicator.all_gather(stream, to, from),
        (Exchange::SendReceive { shift }, Some(from)) => communicator.send_receive(
            stream,
            to,
            (rank + ranks - shift) % ranks,
            from,
            (rank + shift) % ranks,
        ),
        (_, None) => unreachable!("{exchange:?} is never drawn in place"),
    }
}
