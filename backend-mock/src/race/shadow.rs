//! A map from the bytes of a region to cells, whose size follows how finely the bytes were touched.

use std::ops::Range;

use super::history::Cell;

const LEAF_BITS: u32 = 10;
const FAN_BITS: u32 = 5;

#[derive(Debug)]
enum Node {
    Uniform(Cell),
    Inner(Box<[Node; 1 << FAN_BITS]>),
    /// One cell for every `1 << shift` bytes.
    Leaf {
        shift: u8,
        cells: Box<[Cell]>,
    },
}

#[derive(Debug)]
pub(super) struct Shadow {
    root: Node,
    bits: u32,
}

impl Shadow {
    pub fn new(len: u64, cell: Cell) -> Self {
        let needed = u64::BITS - len.saturating_sub(1).leading_zeros();
        let levels = needed.saturating_sub(LEAF_BITS).div_ceil(FAN_BITS);
        Self { root: Node::Uniform(cell), bits: (LEAF_BITS + levels * FAN_BITS).min(60) }
    }

    /// The cell of one byte.
    pub fn get(&self, offset: u64) -> Cell {
        let (mut node, mut bits) = (&self.root, self.bits);
        loop {
            match node {
                Node::Uniform(cell) => return *cell,
                Node::Leaf { shift, cells } => return cells[(offset as usize % (1 << LEAF_BITS)) >> shift],
                Node::Inner(children) => {
                    bits -= FAN_BITS;
                    node = &children[(offset >> bits) as usize % children.len()];
                }
            }
        }
    }

    /// The cell of `len` bytes at `offset`, if they have exactly one of their own.
    pub fn exact(&mut self, offset: u64, len: u64) -> Option<&mut Cell> {
        let (mut node, mut bits) = (&mut self.root, self.bits);
        loop {
            match node {
                Node::Inner(children) => {
                    bits -= FAN_BITS;
                    node = &mut children[(offset >> bits) as usize % (1 << FAN_BITS)];
                }
                Node::Leaf { shift, cells } if len == 1 << *shift && offset & (len - 1) == 0 => {
                    return Some(&mut cells[(offset as usize % (1 << LEAF_BITS)) >> *shift]);
                }
                _ => return None,
            }
        }
    }

    /// Replaces the cell of each piece of `range`, in order.
    pub fn update(&mut self, range: Range<u64>, change: &mut impl FnMut(Range<u64>, Cell) -> Cell) {
        let end = range.end.min(1 << self.bits);
        if range.start < end {
            self.root.update(0, self.bits, range.start, end, change);
        }
    }

    /// Replaces every cell, and returns their number.
    pub fn rewrite(&mut self, change: &mut impl FnMut(Cell) -> Cell) -> usize {
        self.root.rewrite(change)
    }
}

impl Node {
    fn update(
        &mut self,
        base: u64,
        bits: u32,
        start: u64,
        end: u64,
        change: &mut impl FnMut(Range<u64>, Cell) -> Cell,
    ) {
        let whole = end - start == 1 << bits;
        if let Self::Uniform(cell) = *self {
            if whole {
                *self = Self::Uniform(change(start..end, cell));
                return;
            }
            *self = if bits == LEAF_BITS {
                Self::Leaf { shift: LEAF_BITS as u8, cells: Box::new([cell]) }
            } else {
                Self::Inner(Box::new(std::array::from_fn(|_| Self::Uniform(cell))))
            };
        }
        match self {
            Self::Uniform(_) => {}
            Self::Inner(children) => {
                let bits = bits - FAN_BITS;
                let mut at = start;
                while at < end {
                    let index = (at - base) >> bits;
                    let child_base = base + (index << bits);
                    let stop = end.min(child_base + (1 << bits));
                    children[index as usize].update(child_base, bits, at, stop, change);
                    at = stop;
                }
            }
            Self::Leaf { shift, cells } => {
                let alignment = (start | end).trailing_zeros() as u8;
                if alignment < *shift {
                    let finer = *shift - alignment;
                    *cells = (0..cells.len() << finer).map(|i| cells[i >> finer]).collect();
                    *shift = alignment;
                }
                let mut at = start;
                while at < end {
                    let next = at + (1 << *shift);
                    let cell = &mut cells[((at - base) >> *shift) as usize];
                    *cell = change(at..next, *cell);
                    at = next;
                }
            }
        }
        if whole && let Some(cell) = self.only_cell() {
            *self = Self::Uniform(cell);
        }
    }

    fn only_cell(&self) -> Option<Cell> {
        match self {
            Self::Uniform(cell) => Some(*cell),
            Self::Leaf { cells, .. } => cells.iter().all(|cell| *cell == cells[0]).then_some(cells[0]),
            Self::Inner(children) => {
                let Self::Uniform(first) = children[0] else { return None };
                children
                    .iter()
                    .all(|child| matches!(child, Self::Uniform(cell) if *cell == first))
                    .then_some(first)
            }
        }
    }

    fn rewrite(&mut self, change: &mut impl FnMut(Cell) -> Cell) -> usize {
        match self {
            Self::Uniform(cell) => {
                *cell = change(*cell);
                1
            }
            Self::Inner(children) => children.iter_mut().map(|child| child.rewrite(change)).sum(),
            Self::Leaf { cells, .. } => {
                cells.iter_mut().for_each(|cell| *cell = change(*cell));
                cells.len()
            }
        }
    }
}
