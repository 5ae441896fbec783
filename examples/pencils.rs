//! A 3-D pencil decomposition, as spectral and finite-difference codes use: transposes from X to Y to Z and back,
//! and a periodic halo exchange. Two decompositions over different sets of ranks live at once.

mod common;

use std::ops::Range;

use symgpu::prelude::*;
use symgpu::{Buffer, Communicator, Compare, Result, SignalOp, Stream, StridedCopy, SymmetricBuffer, Team};

const X: usize = 0;
const Y: usize = 1;
const Z: usize = 2;

fn main() -> Result<()> {
    let platform = common::platform()?;
    Team::threads(&platform, 6, |world| {
        let stream = world.device().stream()?;
        let all = Decomposition::new(&world, [2, 3], [11, 7, 10])?;
        let last_four = world.split_strided(5, -1, 4)?;
        let some = last_four.map(|team| Decomposition::new(&team, [2, 2], [5, 9, 7])).transpose()?;
        for step in 1..=2 {
            all.exercise(&stream, step)?;
            some.iter().try_for_each(|some| some.exercise(&stream, step))?;
        }
        Ok(())
    })?;
    println!("transposes and halos of two decompositions are right on {}", platform.name());
    Ok(())
}

/// A box of the grid, stored densely with the axis `fastest` last.
#[derive(Clone)]
struct Region {
    ranges: [Range<usize>; 3],
    fastest: usize,
}

impl Region {
    fn len(&self) -> usize {
        self.ranges.iter().map(Range::len).product()
    }

    /// The axes from the slowest to the fastest.
    fn order(&self) -> [usize; 3] {
        [2, 1, 0].map(|step| (self.fastest + step) % 3)
    }

    fn strides(&self) -> [usize; 3] {
        let ([slow, middle, fast], mut strides) = (self.order(), [1; 3]);
        strides[middle] = self.ranges[fast].len();
        strides[slow] = strides[middle] * self.ranges[middle].len();
        strides
    }

    fn offset_of(&self, part: &Region) -> usize {
        (0..3).map(|axis| (part.ranges[axis].start - self.ranges[axis].start) * self.strides()[axis]).sum()
    }

    /// What it shares with `other`, stored as `other` is.
    fn part_for(&self, other: &Region) -> Region {
        let shared = |(a, b): (&Range<usize>, &Range<usize>)| a.start.max(b.start)..a.end.min(b.end);
        Region { ranges: [X, Y, Z].map(|axis| shared((&self.ranges[axis], &other.ranges[axis]))), ..*other }
    }

    fn plane(&self, axis: usize, index: usize) -> Region {
        let mut plane = self.clone();
        plane.ranges[axis] = index..index + 1;
        plane
    }

    /// The field that the example moves about: a different value at each point and step.
    fn field(&self, step: u64) -> Vec<f64> {
        let along = |index: usize, axis: usize| {
            self.ranges[axis].start + index / self.strides()[axis] % self.ranges[axis].len()
        };
        let value = |index| (along(index, X) + 100 * along(index, Y) + 10_000 * along(index, Z)) as f64;
        (0..self.len()).map(|index| value(index) + 1e6 * step as f64).collect()
    }
}

/// Copies `part` between two layouts that hold it.
fn copy_part(
    stream: &Stream,
    part: &Region,
    (to, to_layout): (&mut impl symgpu::AsViewMut<f64>, &Region),
    (from, from_layout): (&impl symgpu::AsView<f64>, &Region),
) -> Result<()> {
    let copy = StridedCopy::new(part.ranges.clone().map(|range| range.len()))
        .source_strides(from_layout.strides())
        .destination_strides(to_layout.strides());
    let (mut to, from) = (to.view_mut(), from.view().slice(from_layout.offset_of(part)..)?);
    stream.copy_strided(&mut to.slice_mut(to_layout.offset_of(part)..)?, &from, copy)
}

/// The ranks of one row or one column of the process grid.
struct Line {
    comm: Communicator,
    /// The planes from the rank below and from the rank above.
    halos: [SymmetricBuffer<f64>; 2],
    arrivals: SymmetricBuffer<u64>,
}

struct Decomposition {
    size: [usize; 3],
    /// The first line trades X for Y, and the second Y for Z.
    lines: [Line; 2],
}

impl Decomposition {
    fn new(team: &Team, [rows, columns]: [usize; 2], size: [usize; 3]) -> Result<Self> {
        let grid = team.grid(rows, columns)?;
        let line = |team: &Team, across: usize| -> Result<Line> {
            let halos = [team.alloc(size[X] * size[across])?, team.alloc(size[X] * size[across])?];
            Ok(Line { comm: Communicator::new(team)?, halos, arrivals: team.zeros(1)? })
        };
        Ok(Self { size, lines: [line(&grid.row, Z)?, line(&grid.column, Y)?] })
    }

    /// The pencil along `axis` of the rank at `position` in `line`, and at this rank's place in the other line.
    fn pencil(&self, axis: usize, line: usize, position: usize) -> Region {
        let mut ranges = self.size.map(|len| 0..len);
        for (index, split) in [X, Y, Z].into_iter().filter(|&other| other != axis).enumerate() {
            let comm = &self.lines[index].comm;
            let place = if index == line { position } else { comm.rank() };
            ranges[split] =
                self.size[split] * place / comm.size()..self.size[split] * (place + 1) / comm.size();
        }
        Region { ranges, fastest: axis }
    }

    fn own(&self, axis: usize) -> Region {
        self.pencil(axis, 0, self.lines[0].comm.rank())
    }

    fn transpose(&self, stream: &Stream, data: &Buffer<f64>, from: usize, to: usize) -> Result<Buffer<f64>> {
        let (line, old, new) = (from.min(to), self.own(from), self.own(to));
        let comm = &self.lines[line].comm;
        let leaving = Vec::from_iter((0..comm.size()).map(|peer| old.part_for(&self.pencil(to, line, peer))));
        let coming =
            Vec::from_iter((0..comm.size()).map(|peer| self.pencil(from, line, peer).part_for(&new)));
        let (sends, receives) = (back_to_back(&leaving), back_to_back(&coming));

        let (mut outbox, mut inbox) = (stream.alloc(old.len())?, stream.alloc(new.len())?);
        for (part, range) in leaving.iter().zip(&sends) {
            copy_part(stream, part, (&mut outbox.slice_mut(range.clone())?, part), (data, &old))?;
        }
        comm.all_to_all_v(stream, &mut inbox, &receives, &outbox, &sends)?;
        let mut result = stream.alloc(new.len())?;
        for (part, range) in coming.iter().zip(&receives) {
            copy_part(stream, part, (&mut result, &new), (&inbox.slice(range.clone())?, part))?;
        }
        Ok(result)
    }

    /// Fills the halos of the X pencil along the axis that `line` splits. `step` counts the calls from 1.
    fn exchange_halos(&self, stream: &Stream, data: &Buffer<f64>, line: usize, step: u64) -> Result<()> {
        let (Line { comm, halos, arrivals }, axis, own) = (&self.lines[line], Y + line, self.own(X));
        let (team, arrived) = (comm.team(), arrivals.signal(0)?);
        // The neighbours must be done with the last step's halos.
        team.barrier(stream)?;
        let edges = [(own.ranges[axis].end - 1, 1), (own.ranges[axis].start, team.size() - 1)];
        for ((index, distance), halo) in edges.into_iter().zip(halos) {
            let (plane, peer) = (own.plane(axis, index), (team.rank() + distance) % team.size());
            let mut packed = stream.alloc(plane.len())?;
            copy_part(stream, &plane, (&mut packed, &plane), (data, &own))?;
            team.put_signal(stream, &halo.slice(..plane.len())?, &packed, arrived, SignalOp::Add(1), peer)?;
        }
        team.wait_signal(stream, arrived, Compare::AtLeast, 2 * step)
    }

    fn exercise(&self, stream: &Stream, step: u64) -> Result<()> {
        let own = self.own(X);
        let mut data = stream.upload(&own.field(step))?;
        for (from, to) in [(X, Y), (Y, Z), (Z, Y), (Y, X)] {
            data = self.transpose(stream, &data, from, to)?;
            assert_eq!(stream.download(&data)?, self.own(to).field(step));
        }
        for (line, axis) in [(0, Y), (1, Z)] {
            self.exchange_halos(stream, &data, line, step)?;
            let outside = [own.ranges[axis].start + self.size[axis] - 1, own.ranges[axis].end];
            for (index, halo) in outside.into_iter().zip(&self.lines[line].halos) {
                let plane = own.plane(axis, index % self.size[axis]);
                assert_eq!(stream.download(&halo.slice(..plane.len())?)?, plane.field(step));
            }
        }
        Ok(())
    }
}

fn back_to_back(parts: &[Region]) -> Vec<Range<usize>> {
    let next = |end: &mut usize, part: &Region| Some(std::mem::replace(end, *end + part.len())..*end);
    parts.iter().scan(0, next).collect()
}
