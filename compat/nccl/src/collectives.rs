//! The collectives, and messages between two ranks.

use symgpu::{Communicator, Result, Stream, View, ViewMut};

use crate::abi::{self, Done, Handle, NativeStream, bytes_of, exports};
use crate::communicator::{Comm, Window};
use crate::group::{self, Message, add_collective, add_messages};
use crate::reductions::{Operation, with_reduction};

/// An address and a size in bytes.
type Range = (u64, usize);

/// A call's buffers. With no input, it works in place.
type Buffers = (Range, Option<Range>);

/// Which memory a call may take as symmetric. In a call with a root, the other ranks may lack one of the buffers.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Windows {
    Use,
    Ignore,
}

fn in_window(windows: &[Window], (address, bytes): Range) -> Option<View<'_, u8>> {
    windows.iter().find_map(|window| {
        let start = address.checked_sub(window.address)? as usize;
        let end = start.checked_add(bytes)?;
        // `slice` would refuse too, but writing its message would show beside a launch.
        window.registered.as_ref().filter(|memory| end <= memory.len())?.slice(start..end).ok()
    })
}

/// # Safety
///
/// As for [`symgpu::Device::raw_view`].
unsafe fn plain(comm: &Comm, (output, input): Buffers) -> Result<(View<'_, u8>, Option<View<'_, u8>>)> {
    // SAFETY: the caller's promise.
    let view =
        |(address, bytes): Range| unsafe { comm.device.raw_view(address, bytes) }.map(ViewMut::into_view);
    Ok((view(output)?, input.map(view).transpose()?))
}

/// Queues `call` on the buffers that `choose` gives for this rank and the number of ranks.
///
/// # Safety
///
/// The stream and the buffers are valid as NCCL requires.
unsafe fn collective(
    (comm, stream): (Handle, NativeStream),
    windows: Windows,
    choose: impl FnOnce(usize, usize) -> Result<Buffers>,
    call: impl FnOnce(&Communicator, &Stream, &mut ViewMut<'_, u8>, Option<View<'_, u8>>) -> Result<()> + 'static,
) -> Result<Done> {
    let comm = Comm::find(comm)?;
    let team = comm.joined()?.team();
    let (output, input) = choose(team.rank(), team.size())?;
    // A bad pointer is refused now, so that the rest of its group is not queued.
    // SAFETY: the caller's promise.
    unsafe { plain(&comm, (output, input)) }?;
    add_collective(move || {
        let joined = comm.joined()?;
        let known = joined.windows.read();
        let known = if windows == Windows::Use { &known[..] } else { &[] };
        // As in NCCL, windows count only if they hold both buffers.
        let (output, input) = match (in_window(known, output), input.map(|input| in_window(known, input))) {
            (Some(output), input @ (None | Some(Some(_)))) => (output, input.flatten()),
            // SAFETY: the caller's promise.
            _ => unsafe { plain(&comm, (output, input)) }?,
        };
        // SAFETY: the caller's promise, which lets the call write the output.
        unsafe {
            comm.device.with_native_stream(stream, |stream| {
                call(&joined.collectives, stream, &mut output.assume_mut(), input)
            })
        }
    })
}

fn apart_unless_equal(output: u64, input: u64, bytes: usize) -> Buffers {
    ((output, bytes), (input != output).then_some((input, bytes)))
}

/// A collective whose output has the size of its input. Ranks other than the root use only the buffer `elsewhere`.
fn rooted(
    output: u64,
    input: u64,
    elsewhere: u64,
    bytes: usize,
    root: i32,
) -> impl FnOnce(usize, usize) -> Result<Buffers> {
    move |rank, size| {
        Ok(if abi::rank(root, size)? == rank {
            apart_unless_equal(output, input, bytes)
        } else {
            ((elsewhere, bytes), None)
        })
    }
}

/// # Safety
///
/// As for [`collective`].
unsafe fn broadcast(
    on: (Handle, NativeStream),
    output: u64,
    input: u64,
    bytes: usize,
    root: i32,
) -> Result<Done> {
    // SAFETY: the caller's promise.
    unsafe {
        collective(
            on,
            Windows::Ignore,
            rooted(output, input, output, bytes, root),
            move |comm, stream, output, input| match input {
                Some(input) => comm.broadcast(stream, output, &input, root as usize),
                None => comm.broadcast_in_place(stream, output, root as usize),
            },
        )
    }
}

/// # Safety
///
/// As for [`collective`].
unsafe fn all_to_all(on: (Handle, NativeStream), output: u64, input: u64, piece: usize) -> Result<Done> {
    let choose = |_, size: usize| Ok(apart_unless_equal(output, input, size * piece));
    // SAFETY: the caller's promise.
    unsafe {
        collective(on, Windows::Use, choose, |comm, stream, output, input| match input {
            Some(input) => comm.all_to_all(stream, output, &input),
            None => comm.all_to_all_in_place(stream, output),
        })
    }
}

/// # Safety
///
/// As for [`collective`].
unsafe fn message(
    (comm, stream): (Handle, NativeStream),
    address: u64,
    bytes: usize,
    peer: i32,
    sends: bool,
) -> Result<Done> {
    let comm = Comm::find(comm)?;
    let peer = abi::rank(peer, comm.joined()?.team().size())?;
    // SAFETY: the caller's promise.
    unsafe { add_messages(comm, stream, [Message { address, bytes, peer, sends }]) }
}

/// Gather if the ranks send `to_root`, and otherwise scatter. In place, the root's own piece needs no message.
///
/// # Safety
///
/// As for [`collective`].
unsafe fn with_root(
    (comm, stream): (Handle, NativeStream),
    whole: u64,
    piece: u64,
    bytes: usize,
    root: i32,
    to_root: bool,
) -> Result<Done> {
    let comm = Comm::find(comm)?;
    let (rank, size) = (comm.joined()?.team().rank(), comm.joined()?.team().size());
    let (root, piece_of) = (abi::rank(root, size)?, |peer: usize| whole.wrapping_add((peer * bytes) as u64));
    let at_root = (0..size).filter(|_| rank == root).map(|peer| Message {
        address: piece_of(peer),
        bytes,
        peer,
        sends: !to_root,
    });
    let messages = at_root.chain([Message { address: piece, bytes, peer: root, sends: to_root }]);
    let is_in_place = rank == root && piece == piece_of(root);
    // SAFETY: the caller's promise.
    unsafe { add_messages(comm, stream, messages.filter(|message| !is_in_place || message.peer != rank)) }
}

exports! {
    on_error: group::fail;

    fn ncclAllReduce(input: u64, output: u64, count: usize, data_type: i32, operation: i32, comm: Handle, stream: NativeStream) {
        let (bytes, operation) = (bytes_of(count, data_type)?, Operation::find(operation, data_type, comm)?);
        let choose = |_, _| Ok(apart_unless_equal(output, input, bytes));
        // SAFETY: the caller's promise.
        unsafe {
            collective((comm, stream), Windows::Use, choose, move |comm, stream, output, input| {
                with_reduction!(operation, |how| match input {
                    Some(input) => comm.all_reduce(stream, output, &input, how),
                    None => comm.all_reduce_in_place(stream, output, how),
                })
            })
        }
    }

    fn ncclReduce(
        input: u64, output: u64, count: usize, data_type: i32, operation: i32, root: i32, comm: Handle, stream: NativeStream,
    ) {
        let (bytes, operation) = (bytes_of(count, data_type)?, Operation::find(operation, data_type, comm)?);
        let choose = rooted(output, input, input, bytes, root);
        // SAFETY: the caller's promise.
        unsafe {
            collective((comm, stream), Windows::Ignore, choose, move |comm, stream, output, input| {
                with_reduction!(operation, |how| match input {
                    Some(input) => comm.reduce(stream, output, &input, how, root as usize),
                    None => comm.reduce_in_place(stream, output, how, root as usize),
                })
            })
        }
    }

    fn ncclBroadcast(input: u64, output: u64, count: usize, data_type: i32, root: i32, comm: Handle, stream: NativeStream) {
        // SAFETY: the caller's promise.
        unsafe { broadcast((comm, stream), output, input, bytes_of(count, data_type)?, root) }
    }

    fn ncclBcast(buffer: u64, count: usize, data_type: i32, root: i32, comm: Handle, stream: NativeStream) {
        // SAFETY: the caller's promise.
        unsafe { broadcast((comm, stream), buffer, buffer, bytes_of(count, data_type)?, root) }
    }

    fn ncclAllGather(input: u64, output: u64, count: usize, data_type: i32, comm: Handle, stream: NativeStream) {
        let piece = bytes_of(count, data_type)?;
        let choose = |rank: usize, size: usize| {
            Ok(((output, size * piece), (input != output.wrapping_add((rank * piece) as u64)).then_some((input, piece))))
        };
        // SAFETY: the caller's promise.
        unsafe {
            collective((comm, stream), Windows::Use, choose, |comm, stream, output, input| match input {
                Some(input) => comm.all_gather(stream, output, &input),
                None => comm.all_gather_in_place(stream, output),
            })
        }
    }

    fn ncclReduceScatter(
        input: u64, output: u64, count: usize, data_type: i32, operation: i32, comm: Handle, stream: NativeStream,
    ) {
        let (piece, operation) = (bytes_of(count, data_type)?, Operation::find(operation, data_type, comm)?);
        let choose = |rank: usize, size: usize| {
            let whole = (input, size * piece);
            Ok(if output == input.wrapping_add((rank * piece) as u64) { (whole, None) } else { ((output, piece), Some(whole)) })
        };
        // SAFETY: the caller's promise.
        unsafe {
            collective((comm, stream), Windows::Use, choose, move |comm, stream, output, input| {
                with_reduction!(operation, |how| match input {
                    Some(input) => comm.reduce_scatter(stream, output, &input, how),
                    None => comm.reduce_scatter_in_place(stream, output, how),
                })
            })
        }
    }

    fn ncclAlltoAll(input: u64, output: u64, count: usize, data_type: i32, comm: Handle, stream: NativeStream) {
        // SAFETY: the caller's promise.
        unsafe { all_to_all((comm, stream), output, input, bytes_of(count, data_type)?) }
    }

    // RCCL's spelling.
    fn ncclAllToAll(input: u64, output: u64, count: usize, data_type: i32, comm: Handle, stream: NativeStream) {
        // SAFETY: the caller's promise.
        unsafe { all_to_all((comm, stream), output, input, bytes_of(count, data_type)?) }
    }

    fn ncclGather(input: u64, output: u64, count: usize, data_type: i32, root: i32, comm: Handle, stream: NativeStream) {
        // SAFETY: the caller's promise.
        unsafe { with_root((comm, stream), output, input, bytes_of(count, data_type)?, root, true) }
    }

    fn ncclScatter(input: u64, output: u64, count: usize, data_type: i32, root: i32, comm: Handle, stream: NativeStream) {
        // SAFETY: the caller's promise.
        unsafe { with_root((comm, stream), input, output, bytes_of(count, data_type)?, root, false) }
    }

    fn ncclSend(input: u64, count: usize, data_type: i32, peer: i32, comm: Handle, stream: NativeStream) {
        // SAFETY: the caller's promise.
        unsafe { message((comm, stream), input, bytes_of(count, data_type)?, peer, true) }
    }

    fn ncclRecv(output: u64, count: usize, data_type: i32, peer: i32, comm: Handle, stream: NativeStream) {
        // SAFETY: the caller's promise.
        unsafe { message((comm, stream), output, bytes_of(count, data_type)?, peer, false) }
    }
}
