//! Many copies in one launch.

use symgpu_hal::extend::Arguments;
use symgpu_hal::{Argument, Device, Error, ErrorKind, Kernel, Launch, Pinned, Pod, Result, Stream, View};

use super::{FILE, THREADS};
use crate::library;

/// Bounds the pinned table, at 32 bytes for each.
const MOST_COPIES: usize = 1 << 24;
/// A block gets at most this many bytes, unless that would make more than `ENOUGH_BLOCKS`.
const BLOCK_BYTES: usize = 32 << 10;
const ENOUGH_BLOCKS: usize = 4096;

/// One copy of [`Copies::copy_ranges`](super::Copies::copy_ranges), in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyRange {
    to: usize,
    from: usize,
    len: usize,
}

impl CopyRange {
    /// `len` elements that start at `from` in the source, and at `to` in the destination.
    pub fn new(to: usize, from: usize, len: usize) -> Self {
        Self { to, from, len }
    }
}

/// A destination and a source of one size.
pub(super) type Pair<'a> = [View<'a, u8>; 2];

pub(super) fn kernel(device: &Device) -> Result<Kernel> {
    library::kernel(device, FILE, "many")
}

pub(super) fn pair<'a, T: Pod>(index: usize, to: View<'a, T>, from: View<'a, T>) -> Result<Pair<'a>> {
    if index >= MOST_COPIES {
        let cause = format!("there are more than {MOST_COPIES} copies; split them over several calls");
        return Err(Error::new(ErrorKind::LimitExceeded, cause));
    }
    if to.len() != from.len() {
        return Err(Error::invalid(format!(
            "the lengths of copy {index} differ: the destination has {} elements and the source {}",
            to.len(),
            from.len()
        )));
    }
    if to.overlaps(&from) {
        return Err(Error::invalid(format!(
            "the two ends of copy {index} overlap; copy through another buffer"
        )));
    }
    Ok([to.as_bytes(), from.as_bytes()])
}

pub(super) fn pairs_of<'a, T: Pod>(
    to: View<'a, T>,
    from: View<'a, T>,
    ranges: &[CopyRange],
) -> Result<Vec<Pair<'a>>> {
    if to.overlaps(&from) {
        return Err(Error::invalid("the source and the destination overlap; copy through another buffer"));
    }
    let pairs = ranges.iter().enumerate().map(|(index, range)| {
        let part = |end: &str, view: View<'a, T>, start: usize| {
            view.slice(start..).and_then(|rest| rest.slice(..range.len)).map_err(|_| {
                Error::invalid(format!(
                    "copy {index} is out of range: it takes {} elements from {start} on, and the {end} has {}",
                    range.len,
                    view.len()
                ))
            })
        };
        pair(index, part("destination", to, range.to)?, part("source", from, range.from)?)
    });
    let pairs = pairs.collect::<Result<Vec<_>>>()?;
    let mut targets: Vec<_> = ranges.iter().filter(|it| it.len > 0).map(|it| (it.to, it.len)).collect();
    targets.sort_unstable();
    match targets.array_windows().find(|[(start, len), (next, _)]| start + len > *next) {
        None => Ok(pairs),
        Some([_, (shared, _)]) => Err(Error::invalid(format!(
            "two copies overlap at element {shared} of the destination; give each a range of its own"
        ))),
    }
}

/// The kernel's table, which keeps all the memory that it points to.
struct Table<'a> {
    rows: Pinned<[u64; 4]>,
    pairs: &'a [Pair<'a>],
}

impl Argument for Table<'_> {
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
        for &[to, from] in self.pairs {
            arguments.usage().touch(to).touch(from);
        }
        self.rows.append_to(arguments)
    }
}

pub(super) fn launch(stream: &Stream, pairs: &[Pair<'_>]) -> Result<()> {
    let total = pairs.iter().fold(0usize, |total, [to, _]| total.saturating_add(to.len()));
    if total == 0 {
        return Ok(());
    }
    let share = (total / ENOUGH_BLOCKS).next_multiple_of(BLOCK_BYTES).max(BLOCK_BYTES);
    let mut rows = Vec::with_capacity(pairs.len());
    for [to, from] in pairs {
        let parts = to.chunks(share).zip(from.chunks(share));
        rows.extend(parts.map(|(to, from)| [to.address(), from.address(), to.len() as u64, 0]));
    }
    let (kernel, table) =
        (kernel(stream.device())?, Table { rows: stream.device().pinned_from(&rows)?, pairs });
    // SAFETY: each row lies within a pair, whose destination the caller may write.
    unsafe { stream.launch(&kernel, Launch::new(rows.len() as u32, THREADS), &[&table]) }
}
