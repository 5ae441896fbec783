//! The errors that several parts of the crate give, and the encoding in which ranks pass values and errors.

use std::fmt::{self, Write};

use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;
use symgpu_hal::{Error, ErrorKind, Result};

pub(crate) fn system(action: &str, errno: Errno) -> Error {
    let advice = if errno == Errno::MFILE { "; raise the limit with `ulimit -n`" } else { "" };
    Error::new(ErrorKind::System, format!("cannot {action}: {errno}{advice}"))
}

pub(crate) fn disagreement(reporter: usize, peer: Option<usize>, detail: u32) -> Error {
    let other = peer.map_or("another rank".into(), |peer| format!("rank {peer}"));
    let cause = format!(
        "rank {reporter} and {other} disagree on {}; make the same collective calls on all ranks, in the same order",
        disputed(detail)
    );
    Error::new(ErrorKind::Mismatch, cause).with_rank(peer.unwrap_or(reporter))
}

fn disputed(detail: u32) -> &'static str {
    match detail {
        1 => "the collective",
        2 => "the element type",
        3 => "the reduction",
        4 => "the root",
        5 => "the count",
        6 => "the algorithm",
        7 => "the buffers",
        _ => "a collective call",
    }
}

pub(crate) fn timed_out(waiter: usize, peer: Option<usize>) -> Error {
    let awaited = peer.map_or("a signal".into(), |peer| format!("rank {peer}"));
    let cause = format!(
        "rank {waiter} timed out waiting for {awaited} on a stream; queue the matching work on every rank, or \
         raise the team's timeout"
    );
    Error::new(ErrorKind::Timeout, cause).with_rank(peer.unwrap_or(waiter))
}

pub(crate) fn left(waiter: usize, peer: usize) -> Error {
    let cause = format!(
        "rank {peer} dropped the team while rank {waiter} still needed it; make the same collective calls on all \
         ranks"
    );
    Error::new(ErrorKind::PeerLost, cause).with_rank(peer)
}

pub(crate) fn all_left(waiter: usize) -> Error {
    let cause = format!(
        "rank {waiter} waits for a signal, and every other rank has left the team; look at their output for why they \
         did not send it"
    );
    Error::new(ErrorKind::PeerLost, cause).with_rank(waiter)
}

pub(crate) fn died(peer: usize, process: u32) -> Error {
    let cause = format!(
        "rank {peer} (process {process}) ended without dropping the team; go on with Team::survivors, or start \
         the job again"
    );
    Error::new(ErrorKind::PeerLost, cause).with_rank(peer)
}

pub(crate) fn exited_with_work(rank: usize) -> Error {
    let cause = format!(
        "rank {rank} exited while its work for the team was still queued; call Stream::synchronize before it ends"
    );
    Error::new(ErrorKind::PeerLost, cause).with_rank(rank)
}

pub(crate) fn aborted(rank: usize, reason: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Aborted, format!("rank {rank} aborted the team: {reason}")).with_rank(rank)
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(|error| Error::invalid(format!("a message cannot be encoded: {error}")))
}

pub(crate) fn decode<T: DeserializeOwned>((rank, message): (usize, &[u8])) -> Result<T> {
    serde_json::from_slice(message).map_err(|_| unreadable(rank))
}

pub(crate) fn unreadable(rank: usize) -> Error {
    let cause =
        format!("rank {rank} sent a message that this rank cannot read; run one program on all ranks");
    Error::new(ErrorKind::Mismatch, cause).with_rank(rank)
}

/// One rank's error, as all ranks report it.
pub(crate) fn blame(rank: usize, error: &Error) -> Error {
    let cause = match error.rank() {
        Some(_) => error.cause().to_owned(),
        None => format!("on rank {rank}: {}", error.cause()),
    };
    Error::new(error.kind(), cause).with_rank(error.rank().unwrap_or(rank)).with_code_of(error)
}

/// A sub-team's error from [`blame`], with the number that the rank at fault has in `ranks`.
pub(crate) fn renumber(error: Error, ranks: &[usize]) -> Error {
    let renumbered = error.rank().and_then(|rank| {
        let cause = error.cause().strip_prefix(&format!("on rank {rank}: "))?;
        Some(blame(*ranks.get(rank)?, &Error::new(error.kind(), cause).with_code_of(&error)))
    });
    renumbered.unwrap_or(error)
}

/// `rank 1`, or `ranks 1, 2`.
pub(crate) fn name_ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    let ranks: Vec<_> = ranks.into_iter().map(|rank| rank.to_string()).collect();
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, ranks.join(", "))
}

/// Refuses values, one for each rank, that are not all equal, and says who has which.
pub(crate) fn require_equal<T: PartialEq + fmt::Display>(
    what: &str,
    values: impl IntoIterator<Item = T>,
    advice: &str,
) -> Result<()> {
    let mut groups: Vec<(T, Vec<usize>)> = Vec::new();
    for (rank, value) in values.into_iter().enumerate() {
        match groups.iter_mut().find(|(held, _)| *held == value) {
            Some((_, ranks)) => ranks.push(rank),
            None => groups.push((value, vec![rank])),
        }
    }
    let Some((_, fewest)) =
        groups.iter().rev().min_by_key(|(_, ranks)| ranks.len()).filter(|_| groups.len() > 1)
    else {
        return Ok(());
    };
    let mut cause = format!("the ranks disagree on {what}:");
    for (value, ranks) in &groups {
        let _ = write!(cause, " {value} on {};", name_ranks(ranks.iter().copied()));
    }
    Err(Error::new(ErrorKind::Mismatch, format!("{cause} {advice}")).with_rank(fewest[0]))
}
