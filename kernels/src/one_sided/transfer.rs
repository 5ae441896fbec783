//! Checking and queueing puts and gets.

use std::marker::PhantomData;

use symgpu_hal::extend::Usage;
use symgpu_hal::raw::Direction;
use symgpu_hal::{ByValue, Error, Launch, Pod, Result, Stream, View};
use symgpu_team::Team;

use super::kernels::{Pointer, with_kernels};

const THREADS: u32 = 256;

/// The shape of a strided put or get: rows of consecutive elements, with a stride on each side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strided {
    count: usize,
    length: usize,
    to_stride: usize,
    from_stride: usize,
}

impl Strided {
    /// `count` rows of `length` elements, with no gaps on either side.
    pub fn rows(count: usize, length: usize) -> Self {
        Self { count, length, to_stride: length, from_stride: length }
    }

    /// Sets the elements from one row's start to the next in the destination: at least a row's length.
    #[must_use]
    pub fn destination_stride(mut self, elements: usize) -> Self {
        self.to_stride = elements;
        self
    }

    /// Sets the elements from one row's start to the next in the source. Zero repeats one row.
    #[must_use]
    pub fn source_stride(mut self, elements: usize) -> Self {
        self.from_stride = elements;
        self
    }

    /// The elements from the first row's start to the last one's end, which `side` must hold.
    fn span(&self, side: &str, stride: usize, len: usize) -> Result<usize> {
        let Self { count, length, .. } = *self;
        let span = (count as u128 - 1) * stride as u128 + length as u128;
        if span <= len as u128 {
            return Ok(span as usize);
        }
        Err(Error::invalid(format!(
            "{count} rows of {length} with a stride of {stride} need {span} elements, and the {side} has {len}"
        )))
    }

    /// Whether a destination row meets a source row, if the source starts `offset` elements after the destination.
    fn meets_itself(&self, offset: i128) -> bool {
        let [count, length, to, from] =
            [self.count, self.length, self.to_stride, self.from_stride].map(|n| n as i128);
        (0..count).any(|row| {
            let start = offset + row * from;
            // The last destination row that starts before this one ends.
            let nearest = (start + length - 1).div_euclid(to.max(1)).min(count - 1);
            nearest >= 0 && nearest * to + length > start
        })
    }
}

/// The two ends of a put or a get, with a valid peer and stream.
pub(super) struct Transfer<'a, T> {
    stream: &'a Stream,
    pub to: Pointer<'a>,
    pub from: Pointer<'a>,
    lengths: (usize, usize),
    is_local: bool,
    element: PhantomData<T>,
}

fn overlap() -> Error {
    Error::invalid("the source and the destination overlap; copy through another buffer")
}

impl<'a, T: Pod> Transfer<'a, T> {
    pub fn put(
        team: &'a Team,
        stream: &'a Stream,
        to: View<'a, T>,
        from: View<'a, T>,
        peer: usize,
    ) -> Result<Self> {
        Self::new(team, stream, (to, team.peer_address(to, peer)?), (from, from.address()), peer)
    }

    pub fn get(
        team: &'a Team,
        stream: &'a Stream,
        to: View<'a, T>,
        from: View<'a, T>,
        peer: usize,
    ) -> Result<Self> {
        Self::new(team, stream, (to, to.address()), (from, team.peer_address(from, peer)?), peer)
    }

    fn new(
        team: &'a Team,
        stream: &'a Stream,
        to: (View<'a, T>, u64),
        from: (View<'a, T>, u64),
        peer: usize,
    ) -> Result<Self> {
        team.require_stream(stream)?;
        let pointer = |(view, address): (View<'a, T>, u64)| Pointer { team, view: view.as_bytes(), address };
        let (lengths, is_local) = ((to.0.len(), from.0.len()), peer == team.rank());
        Ok(Self { stream, to: pointer(to), from: pointer(from), lengths, is_local, element: PhantomData })
    }

    /// Requires two ranges of one length that are apart.
    pub fn whole(self) -> Result<Self> {
        let (to, from) = self.lengths;
        if to != from {
            return Err(Error::invalid(format!(
                "the lengths differ: the destination has {to} elements and the source {from}; slice the longer one"
            )));
        }
        if self.is_local && self.to.view.overlaps(&self.from.view) { Err(overlap()) } else { Ok(self) }
    }

    /// Queues a copy of the [`whole`](Self::whole) ranges.
    pub fn copy(&self) -> Result<()> {
        let Self { to, from, .. } = self;
        let direction = match (from.view.is_pinned(), to.view.is_pinned()) {
            (true, _) => Direction::HostToDevice,
            (_, true) => Direction::DeviceToHost,
            _ => Direction::DeviceToDevice,
        };
        let mut usage = Usage::new();
        usage.touch(to.view).touch(from.view).depend_on(to.team.error_state());
        self.stream.submit("Team::put", &usage, |backend, stream| match to.view.len() {
            0 => Ok(()),
            // SAFETY: the ranges are apart and of one size, and this rank's views keep the peer's copies mapped.
            bytes => unsafe { backend.copy(stream, to.address, from.address, bytes, direction) },
        })
    }

    pub fn copy_rows(self, mut rows: Strided) -> Result<()> {
        let size = size_of::<T>();
        if rows.count == 0 || rows.length == 0 || size == 0 {
            return self.front(0)?.copy();
        }
        if rows.count == 1 {
            rows = Strided::rows(1, rows.length);
        }
        if rows.to_stride < rows.length {
            let Strided { length, to_stride, .. } = rows;
            return Err(Error::invalid(format!(
                "rows of {length} elements overlap in the destination, whose stride is {to_stride}; make it larger"
            )));
        }
        let span = rows.span("destination", rows.to_stride, self.lengths.0)?;
        rows.span("source", rows.from_stride, self.lengths.1)?;
        let [count, length, to_stride, from_stride] =
            [rows.count, rows.length * size, rows.to_stride * size, rows.from_stride * size];
        let bytes = Strided { count, length, to_stride, from_stride };
        if self.is_local
            && self.to.view.overlaps(&self.from.view)
            && bytes.meets_itself(i128::from(self.from.address) - i128::from(self.to.address))
        {
            return Err(overlap());
        }
        if (to_stride, from_stride) == (length, length) {
            return self.front(span * size)?.copy();
        }
        with_kernels(self.stream.device(), |kernels| {
            let shape = ByValue([count, length, to_stride, from_stride].map(|n| n as u64));
            // SAFETY: every row is within its range, and the arguments keep both.
            unsafe {
                self.stream.launch(&kernels.copy_rows, self.grid(bytes), &[&self.to, &self.from, &shape])
            }
        })
    }

    fn front(mut self, bytes: usize) -> Result<Self> {
        (self.to.view, self.from.view) = (self.to.view.slice(..bytes)?, self.from.view.slice(..bytes)?);
        Ok(self)
    }

    /// Enough blocks to fill half the GPU, which leaves room for peers' kernels that wait.
    fn grid(&self, bytes: Strided) -> Launch {
        let addresses = (self.to.address | self.from.address) as usize | bytes.to_stride | bytes.from_stride;
        let width =
            [16, 4].into_iter().find(|&width| (addresses | bytes.length).is_multiple_of(width)).unwrap_or(1);
        let words = bytes.length / width;
        let across = words.min(THREADS as usize).next_power_of_two();
        let down = THREADS as usize / across;
        let blocks = 4 * self.stream.device().info().multiprocessors as usize;
        let along_rows = bytes.count.div_ceil(down).min(blocks);
        let along_row = words.div_ceil(across).min(blocks / along_rows);
        Launch::new_3d([along_row as u32, along_rows as u32, 1], [across as u32, down as u32, 1])
    }
}

#[cfg(test)]
mod tests {
    use super::Strided;

    #[test]
    fn overlap_of_rows_is_exact() {
        let shapes = (1..4).flat_map(|count| (1..4).map(move |length| Strided::rows(count, length)));
        let shapes =
            shapes.flat_map(|rows| (rows.length..7).map(move |stride| rows.destination_stride(stride)));
        for rows in shapes.flat_map(|rows| (0..7).map(move |stride| rows.source_stride(stride))) {
            let elements = |start: i128, stride: usize| -> Vec<_> {
                let offsets =
                    (0..rows.count).flat_map(|row| (0..rows.length).map(move |at| row * stride + at));
                offsets.map(|offset| start + offset as i128).collect()
            };
            for offset in -20..20 {
                let written = elements(0, rows.to_stride);
                let meets = elements(offset, rows.from_stride).iter().any(|read| written.contains(read));
                assert_eq!(rows.meets_itself(offset), meets, "{rows:?} at {offset}");
            }
        }
    }
}
