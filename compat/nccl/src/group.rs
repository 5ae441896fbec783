//! `ncclGroupStart` and `ncclGroupEnd`. A call outside a group is a group of one.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use symgpu::prelude::*;
use symgpu::{Error, Result, Stream, View};

use crate::abi::{Done, NativeStream, exports};
use crate::communicator::Comm;
use crate::status::{contain, misuse};
use crate::workers::{self, Task};

/// A send or a receive.
pub struct Message {
    pub address: u64,
    pub bytes: usize,
    pub peer: usize,
    pub sends: bool,
}

/// A call that waits for the other ranks' hosts.
pub struct Setup {
    /// Those that are in progress meanwhile. The first gives the device, and says whether the call blocks.
    pub comms: Vec<Arc<Comm>>,
    pub task: Task,
}

type Queue = Box<dyn FnOnce() -> Result<()>>;

#[derive(Default)]
struct Group {
    depth: usize,
    setups: Vec<Setup>,
    collectives: Vec<Queue>,
    messages: Vec<(Arc<Comm>, Vec<NativeStream>, Vec<Message>)>,
    /// The first refusal of a collective or a message.
    error: Option<Error>,
}

thread_local!(static GROUP: RefCell<Group> = RefCell::default());

/// Runs `calls` as one group, within any that is open.
pub fn grouped(calls: impl FnOnce() -> Result<()>) -> Result<Done> {
    GROUP.with_borrow_mut(|group| group.depth += 1);
    let added = contain(calls);
    added.and(end())
}

pub fn add_setup(setup: Setup) -> Result<Done> {
    grouped(|| {
        GROUP.with_borrow_mut(|group| group.setups.push(setup));
        Ok(())
    })
}

pub fn add_collective(queue: impl FnOnce() -> Result<()> + 'static) -> Result<Done> {
    if GROUP.with_borrow(|group| group.depth == 0) {
        return queue().map(|()| Done::Now);
    }
    GROUP.with_borrow_mut(|group| group.collectives.push(Box::new(queue)));
    Ok(Done::Now)
}

/// # Safety
///
/// The stream and the messages' memory are valid as NCCL requires.
pub unsafe fn add_messages(
    comm: Arc<Comm>,
    stream: NativeStream,
    messages: impl IntoIterator<Item = Message>,
) -> Result<Done> {
    grouped(|| {
        GROUP.with_borrow_mut(|group| {
            match group.messages.iter_mut().find(|(known, ..)| Arc::ptr_eq(known, &comm)) {
                Some((_, streams, known)) => {
                    streams.extend(Some(stream).filter(|stream| !streams.contains(stream)));
                    known.extend(messages);
                }
                None => group.messages.push((comm, vec![stream], messages.into_iter().collect())),
            }
        });
        Ok(())
    })
}

/// Makes the open group fail as a whole, as in NCCL. The rest of its calls could wait for the one that was refused.
pub fn fail(error: &Error) {
    GROUP.with_borrow_mut(|group| {
        if group.depth > 0 {
            group.error.get_or_insert_with(|| error.clone());
        }
    });
}

/// Closes the innermost group, and returns its calls if that was the outermost.
fn close() -> Result<Group> {
    GROUP.with_borrow_mut(|group| {
        group.depth = group
            .depth
            .checked_sub(1)
            .ok_or_else(|| misuse("no group is open; call ncclGroupStart first"))?;
        Ok(if group.depth == 0 { std::mem::take(group) } else { Group::default() })
    })
}

fn end() -> Result<Done> {
    let Group { setups, collectives, messages, error, .. } = close()?;
    let done = run_setups(setups)?;
    error.map_or(Ok(()), Err)?;
    collectives.into_iter().try_for_each(|queue| queue())?;
    for (comm, streams, messages) in messages {
        // SAFETY: `add_messages` has its caller's promise.
        unsafe { queue_messages(&comm, &streams, &messages) }?;
    }
    Ok(done)
}

/// Ranks run at the same time, as each may wait for the others. The calls of one communicator run in their order.
fn run_setups(setups: Vec<Setup>) -> Result<Done> {
    let mut by_comm: Vec<Vec<Setup>> = Vec::new();
    for setup in setups {
        setup.comms.iter().for_each(|comm| _ = comm.setups.fetch_add(1, Ordering::AcqRel));
        match by_comm.iter_mut().find(|calls| Arc::ptr_eq(&calls[0].comms[0], &setup.comms[0])) {
            Some(calls) => calls.push(setup),
            None => by_comm.push(vec![setup]),
        }
    }
    let (mut awaited, mut done) = (Vec::new(), Done::Now);
    for calls in by_comm {
        let (device, blocking) = (calls[0].comms[0].device.ordinal(), calls[0].comms[0].blocking);
        let run = move |Setup { comms, task }| {
            let outcome = contain(task);
            for comm in comms {
                if let (Err(error), false) = (&outcome, blocking) {
                    comm.late_error.get_or_init(|| error.clone());
                }
                comm.setups.fetch_sub(1, Ordering::AcqRel);
            }
            outcome
        };
        let outcome = workers::start(device, Box::new(move || first_error(calls.into_iter().map(run))))?;
        if blocking { awaited.push(outcome) } else { done = Done::Later }
    }
    first_error(awaited.iter().map(|outcome| outcome.recv().map_err(Error::other)?)).map(|()| done)
}

/// Unlike `try_for_each`, it takes every outcome.
fn first_error(outcomes: impl Iterator<Item = Result<()>>) -> Result<()> {
    outcomes.collect::<Vec<_>>().into_iter().collect()
}

/// The messages run on the first stream, which the others join, as in NCCL.
///
/// # Safety
///
/// As for [`add_messages`].
unsafe fn queue_messages(comm: &Comm, streams: &[NativeStream], messages: &[Message]) -> Result<()> {
    let (mut sends, mut receives) = (Vec::new(), Vec::new());
    for &Message { address, bytes, peer, sends: is_send } in messages {
        // SAFETY: the caller's promise.
        let view = unsafe { comm.device.raw_view::<u8>(address, bytes) }?;
        if is_send { sends.push((view.into_view(), peer)) } else { receives.push((view, peer)) }
    }
    let is_overwritten = |send: &View<'_, u8>| {
        let (start, end) = (send.address(), send.address() + send.len() as u64);
        let mut receives = messages.iter().filter(|message| !message.sends);
        receives.any(|receive| start.max(receive.address) < end.min(receive.address + receive.bytes as u64))
    };
    // SAFETY: the caller's promise.
    unsafe {
        comm.device.with_native_stream(streams[0], |stream: &Stream| {
            streams[1..].iter().try_for_each(|&other| stream.follow_native(other))?;
            // NCCL lets a group receive into memory that it sends. A copy gives the peer what was there before.
            let mut copies = Vec::new();
            for (index, (send, _)) in sends.iter().enumerate().filter(|(_, (send, _))| is_overwritten(send)) {
                let mut copy = stream.alloc(send.len())?;
                stream.copy(&mut copy, send)?;
                copies.push((index, copy));
            }
            let mut sends = sends;
            copies.iter().for_each(|(index, copy)| sends[*index].0 = copy.view());
            comm.joined()?.collectives.send_receive_group(stream, &mut receives, &sends)?;
            streams[1..].iter().try_for_each(|&other| stream.precede_native(other))
        })
    }
}

exports! {
    fn ncclGroupStart() {
        GROUP.with_borrow_mut(|group| group.depth += 1);
        Ok(Done::Now)
    }

    fn ncclGroupEnd() { end() }

    fn ncclGroupSimulateEnd(_estimate: usize) {
        close()?;
        Err(Error::unsupported("symgpu estimates no times; the group was closed and not run"))
    }
}
