//! Many copies in one launch.

use symgpu_hal::extend::Arguments;
use symgpu_hal::{Argument, Device, Error, ErrorKind, Kernel, Launch, Pod, Result, Stream, View, Zeroable};
use symgpu_team::Team;

use super::{FILE, THREADS};
use crate::library;

/// Bounds the pinned table, at 24 bytes for each.
const MOST_COPIES: usize = 1 << 24;
/// A block gets at most this many bytes, unless that would make more than `ENOUGH_BLOCKS`.
const BLOCK_BYTES: u64 = 32 << 10;
const ENOUGH_BLOCKS: u64 = 4096;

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

/// A destination's address, a source's, and a size in bytes.
type Row = [u64; 3];

/// Copies that have passed their checks.
#[derive(Default)]
pub(crate) struct Batch<'a> {
    rows: Vec<Row>,
    memory: Vec<View<'a, u8>>,
    team: Option<&'a Team>,
}

/// The destination or the source of a list of ranges: a view, or a peer's copy of one.
pub(crate) struct Side<'a, T> {
    /// What keeps the memory.
    view: View<'a, T>,
    address: u64,
    len: usize,
}

impl<'a, T: Pod> Side<'a, T> {
    pub fn local(view: View<'a, T>) -> Self {
        Self { view, address: view.address(), len: view.len() }
    }

    pub fn remote(team: &Team, view: View<'a, T>, peer: usize) -> Result<Self> {
        Ok(Self {
            view,
            address: team.peer_address(view.slice(..0)?, peer)?,
            len: team.peer_len(&view, peer)?,
        })
    }
}

pub(super) fn kernel(device: &Device) -> Result<Kernel> {
    library::kernel(device, FILE, "many")
}

fn require_few_enough(copies: usize) -> Result<()> {
    if copies <= MOST_COPIES {
        return Ok(());
    }
    let cause = format!("there are more than {MOST_COPIES} copies; split them over several calls");
    Err(Error::new(ErrorKind::LimitExceeded, cause))
}

impl<'a> Batch<'a> {
    pub fn of_pairs<T: Pod>(pairs: impl Iterator<Item = (View<'a, T>, View<'a, T>)>) -> Result<Self> {
        let mut batch = Self::default();
        for (index, (to, from)) in pairs.enumerate() {
            require_few_enough(index + 1)?;
            if to.len() != from.len() {
                return Err(Error::invalid(format!(
                    "the lengths of copy {index} differ: the destination has {} elements and the source {}",
                    to.len(),
                    from.len()
                )));
            }
            if to.overlaps(&from) {
                let cause = format!("the two ends of copy {index} overlap; copy through another buffer");
                return Err(Error::invalid(cause));
            }
            batch.rows.push([to.address(), from.address(), to.size_in_bytes() as u64]);
            batch.memory.extend([to.as_bytes(), from.as_bytes()]);
        }
        Ok(batch)
    }

    /// `team` is the team whose rank holds one of the sides, if any does.
    pub fn of_ranges<T: Pod>(
        to: Side<'a, T>,
        from: Side<'a, T>,
        ranges: &[CopyRange],
        team: Option<&'a Team>,
    ) -> Result<Self> {
        require_few_enough(ranges.len())?;
        let end = |side: &Side<'_, T>| side.address + (side.len * size_of::<T>()) as u64;
        if to.address.max(from.address) < end(&to).min(end(&from)) {
            return Err(Error::invalid(
                "the source and the destination overlap; copy through another buffer",
            ));
        }
        let mut rows = Vec::with_capacity(ranges.len());
        let bytes = |elements: usize| (elements * size_of::<T>()) as u64;
        for (index, &CopyRange { to: target, from: source, len }) in ranges.iter().enumerate() {
            for (end, start, has) in [("destination", target, to.len), ("source", source, from.len)] {
                if start > has || len > has - start {
                    return Err(Error::invalid(format!(
                        "copy {index} is out of range: it takes {len} elements from {start} on, and the {end} has {has}"
                    )));
                }
            }
            if bytes(len) > 0 {
                rows.push([to.address + bytes(target), from.address + bytes(source), bytes(len)]);
            }
        }
        rows.sort_unstable_by_key(|&[to, ..]| to);
        if let Some([_, [shared, ..]]) =
            rows.array_windows().find(|[[start, _, len], [next, ..]]| start + len > *next)
        {
            let shared = (shared - to.address) / bytes(1);
            return Err(Error::invalid(format!(
                "two copies overlap at element {shared} of the destination; give each a range of its own"
            )));
        }
        Ok(Self { rows, memory: vec![to.view.as_bytes(), from.view.as_bytes()], team })
    }

    pub fn launch(mut self, stream: &Stream) -> Result<()> {
        self.share_out();
        let Some(&first) = self.rows.first() else { return Ok(()) };
        let bounds = |(low, high): (Row, Row), row: &Row| {
            (std::array::from_fn(|at| low[at].min(row[at])), std::array::from_fn(|at| high[at].max(row[at])))
        };
        let ([to, from, _], high) = self.rows.iter().fold((first, first), bounds);
        let is_near = (high[0] - to) | (high[1] - from) | high[2] <= u32::MAX.into();
        let offsets = self.rows.iter().map(|row| [row[0] - to, row[1] - from, row[2]].map(|it| it as u32));
        // A launch costs more the more bytes it carries, and reading a table across the bus costs more still.
        match self.rows.len() {
            ..=32 if is_near => self.queue(stream, "few_32", &Offsets::<32>::new([to, from], offsets)),
            ..=320 if is_near => self.queue(stream, "few_320", &Offsets::<320>::new([to, from], offsets)),
            _ => self.queue(stream, "many", &stream.device().pinned_from(&self.rows)?),
        }
    }

    /// Makes each row the work of one block.
    fn share_out(&mut self) {
        let total = self.rows.iter().fold(0u64, |total, &[.., bytes]| total.saturating_add(bytes));
        let share = (total / ENOUGH_BLOCKS).next_multiple_of(BLOCK_BYTES).max(BLOCK_BYTES);
        let mut rests = Vec::new();
        self.rows.retain_mut(|[to, from, bytes]| {
            while *bytes > share {
                rests.push([*to, *from, share]);
                (*to, *from, *bytes) = (*to + share, *from + share, *bytes - share);
            }
            *bytes > 0
        });
        self.rows.append(&mut rests);
    }

    fn queue(&self, stream: &Stream, kernel: &str, table: &dyn Argument) -> Result<()> {
        let (kernel, launch) =
            (library::kernel(stream.device(), FILE, kernel)?, Launch::new(self.rows.len() as u32, THREADS));
        // SAFETY: each row lies within the batch's memory, and the caller may write the destinations.
        unsafe { stream.launch(&kernel, launch, &[table, self]) }
    }
}

/// It is no parameter, and only keeps the memory that the table points to.
impl Argument for Batch<'_> {
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
        for &memory in &self.memory {
            arguments.usage().touch(memory);
        }
        if let Some(team) = self.team {
            arguments.usage().depend_on(team.error_state());
        }
        Ok(())
    }
}

/// `Offsets` in `copies.cu`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Offsets<const ROWS: usize> {
    starts: [u64; 2],
    rows: [[u32; 3]; ROWS],
}

// SAFETY: it holds only integers, and `new` makes sure that it has no padding.
unsafe impl<const ROWS: usize> Zeroable for Offsets<ROWS> {}
// SAFETY: as above.
unsafe impl<const ROWS: usize> Pod for Offsets<ROWS> {}

impl<const ROWS: usize> Offsets<ROWS> {
    fn new(starts: [u64; 2], rows: impl Iterator<Item = [u32; 3]>) -> Self {
        const { assert!(ROWS.is_multiple_of(2)) };
        let mut table = Self { starts, rows: [[0; 3]; ROWS] };
        table.rows.iter_mut().zip(rows).for_each(|(slot, row)| *slot = row);
        table
    }
}

impl<const ROWS: usize> Argument for Offsets<ROWS> {
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
        arguments.value(*self);
        Ok(())
    }
}
