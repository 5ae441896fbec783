//! Sending signals, and waiting for them or for all ranks.

use symgpu_hal::extend::Usage;
use symgpu_hal::raw::WordOp;
use symgpu_hal::{AsView, Error, Launch, Pod, Result, Stream};
use symgpu_team::extend::{Message, Signature};
use symgpu_team::{Signal, Team};

use super::kernels::{OrderedBy, Pointer, with_kernels};
use super::transfer::Transfer;

/// Up to here one block copies faster than a second launch starts.
const FUSED_BYTES: usize = 64 << 10;

/// How a signal changes its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SignalOp {
    /// Stores the value.
    Set(u64),
    /// Adds the value atomically, and wraps.
    Add(u64),
}

/// How a wait compares a signal with its value.
///
/// The orderings look at the sign of their difference, so a counter may wrap. The two must be less than 2^63 apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compare {
    /// `signal == value`
    Equal,
    /// `signal != value`. It always waits in a kernel, which is slow where a team [should not spin](Team::may_spin).
    /// For a counter, use `Greater` there.
    NotEqual,
    /// `signal > value`
    Greater,
    /// `signal >= value`
    AtLeast,
    /// `signal < value`
    Less,
    /// `signal <= value`
    AtMost,
}

pub(super) fn send<T: Pod>(
    team: &Team,
    stream: &Stream,
    transfer: Option<Transfer<'_, T>>,
    signal: Signal<'_>,
    op: SignalOp,
    peer: usize,
) -> Result<()> {
    team.require_stream(stream)?;
    let word =
        Pointer { team, view: signal.view().as_bytes(), address: team.peer_address(signal.view(), peer)? };
    let (mut to, mut from, mut bytes) = (word, word, 0);
    // Where processes share a GPU in time slices, a stream operation needs no slice of its own.
    let by_stream = !team.may_spin() && matches!(op, SignalOp::Set(_));
    if let Some(transfer) = &transfer {
        if transfer.to.view.overlaps(&word.view) {
            return Err(Error::invalid("the signal lies in the destination; give it a word of its own"));
        }
        match transfer.to.view.len() {
            fused @ ..=FUSED_BYTES if !by_stream => (to, from, bytes) = (transfer.to, transfer.from, fused),
            _ => transfer.copy()?,
        }
    }
    let (code, value) = match op {
        SignalOp::Set(value) => (0u32, value),
        SignalOp::Add(value) => (1, value),
    };
    if by_stream {
        let mut usage = Usage::new();
        usage.touch(word.view).depend_on(team.error_state());
        // SAFETY: this rank's copy of the signal keeps the peer's mapped.
        return stream.submit("Team::signal", &usage, |backend, stream| unsafe {
            backend.word_ops(stream, &[WordOp::Write(word.address, value)])
        });
    }
    let launch = Launch::new(1, (bytes as u32 / 16).clamp(1, 512).next_multiple_of(32));
    if matches!(op, SignalOp::Add(_)) && !team.has_native_atomics() {
        let node = team.node();
        let peer = team.translate_rank(peer, &node)?.unwrap_or(peer) as u32;
        // SAFETY: both ranges hold `bytes`, the arguments keep them and the word, and the lock has the team's deadline.
        return with_kernels(team.device(), |kernels| unsafe {
            stream.launch(
                &kernels.put_with_locked_add,
                launch,
                &[&node, &to, &from, &bytes, &signal, &value, &peer],
            )
        });
    }
    let launch = launch.early_start();
    with_kernels(team.device(), |kernels| {
        // SAFETY: both ranges hold `bytes`, and the arguments keep them and the word.
        unsafe {
            stream.launch(&kernels.put_with_signal, launch, &[&to, &from, &bytes, &word, &code, &value])
        }
    })
}

pub(super) fn wait(
    team: &Team,
    stream: &Stream,
    signal: Signal<'_>,
    compare: Compare,
    value: u64,
) -> Result<()> {
    const HALF_TURN: u64 = 1 << 63;
    team.require_stream(stream)?;
    team.peer_address(signal.view(), team.rank())?;
    let at_least = |offset: u64| team.flag_wait_signal(stream, signal, value.wrapping_add(offset), false);
    match compare {
        Compare::Equal if !team.may_spin() => team.flag_wait_signal(stream, signal, value, true),
        Compare::AtLeast if !team.may_spin() => at_least(0),
        Compare::Greater if !team.may_spin() => at_least(1),
        // Words compare on a circle, where being behind a value is being at or past its opposite.
        Compare::Less if !team.may_spin() => at_least(HALF_TURN),
        Compare::AtMost if !team.may_spin() => at_least(HALF_TURN + 1),
        // No stream operation waits for a word to differ.
        _ => with_kernels(team.device(), |kernels| {
            let (word, code) = (signal.view(), compare as u32);
            // SAFETY: the arguments match, and the wait has the team's deadline.
            unsafe {
                stream.launch(
                    &kernels.wait_for_signal,
                    Launch::new(1, 1).early_start(),
                    &[&team.node(), &word, &code, &value],
                )
            }
        }),
    }
}

pub(super) fn barrier(team: &Team, stream: &Stream) -> Result<()> {
    if team.spans_machines() {
        return barrier_across(team, stream);
    }
    if !team.may_spin() {
        return team.flag_barrier(stream);
    }
    team.require_stream(stream)?;
    let launch = Launch::new(1, team.size() as u32).early_start();
    with_kernels(team.device(), |kernels| {
        // SAFETY: the team is the one parameter, and the wait has its deadline.
        unsafe { stream.launch(&kernels.stream_barrier, launch, &[team, &OrderedBy(team.barrier_order())]) }
    })
}

/// Each machine meets, then their first ranks, and then each machine again.
fn barrier_across(team: &Team, stream: &Stream) -> Result<()> {
    let (node, nothing) = (team.node(), team.device().alloc::<u8>(0)?);
    barrier(&node, stream)?;
    if node.rank() == 0 {
        let peers = team.machines().iter().map(|ranks| ranks[0]).filter(|&peer| peer != team.rank());
        let messages: Vec<_> = peers.map(|peer| Message { peer, data: nothing.view() }).collect();
        // SAFETY: nothing is received.
        unsafe { team.exchange(stream, Signature([u64::MAX; 6]), &messages, &messages) }?;
    }
    barrier(&node, stream)
}
