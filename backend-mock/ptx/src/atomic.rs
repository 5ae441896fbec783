//! The arithmetic of atomics and multicast reductions, as pure functions.

use crate::ir::{Mode, Row, Width};
use crate::number::{Format, Round, float};
use crate::syntax::types::Type;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    Add,
    Min,
    Max,
    And,
    Or,
    Xor,
    Increment,
    Decrement,
    Exchange,
    CompareSwap,
    /// On an [`mbarrier`]; `drops` also lowers the count of later phases.
    Arrive {
        drops: bool,
    },
}

/// The 64 bits of an `mbarrier`, which PTX keeps opaque: the arrivals still missing, those that each phase
/// expects, the bytes of copies still missing, and the parity of the phase.
pub(crate) mod mbarrier {
    const COUNT: u64 = (1 << 20) - 1;
    /// A copy may end before it is expected, so this count is signed.
    const BYTES: u64 = (1 << 21) - 1;

    pub fn new(expected: u64) -> u64 {
        (expected & COUNT) << 20 | expected & COUNT
    }

    pub fn phase(state: u64) -> u64 {
        state >> 63
    }

    /// What [`arrive`] takes: a number of arrivals, and of further bytes to wait for.
    pub fn operand(arrivals: u64, bytes: u64) -> u64 {
        bytes << 32 | arrivals & COUNT
    }

    pub fn arrive(state: u64, operand: u64, drops: bool) -> u64 {
        let expected = (state >> 20).wrapping_sub(if drops { operand } else { 0 }) & COUNT;
        match (state.wrapping_sub(operand) & COUNT, ((state >> 40) + (operand >> 32)) & BYTES) {
            (0, 0) => (phase(state) ^ 1) << 63 | new(expected),
            (missing, bytes) => phase(state) << 63 | bytes << 40 | expected << 20 | missing,
        }
    }
}

impl Operator {
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "add" => Self::Add,
            "min" => Self::Min,
            "max" => Self::Max,
            "and" => Self::And,
            "or" => Self::Or,
            "xor" => Self::Xor,
            "inc" => Self::Increment,
            "dec" => Self::Decrement,
            "exch" => Self::Exchange,
            "cas" => Self::CompareSwap,
            _ => return None,
        })
    }
}

/// An operator on a type of at most 64 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Operation {
    pub operator: Operator,
    pub ty: Type,
    /// Single-precision sums in global memory flush subnormals to zero.
    pub flush: bool,
}

impl Operation {
    /// `None` if the operator does not apply to the type.
    pub fn new(operator: Operator, ty: Type) -> Option<Self> {
        let valid = match ty.format() {
            Some(Format::F16 | Format::Bf16 | Format::F32 | Format::F64) => {
                matches!(operator, Operator::Add | Operator::Min | Operator::Max)
            }
            _ => ty.is_integer() && ty.bits >= 16,
        };
        valid.then_some(Self { operator, ty, flush: false })
    }

    /// `replacement` is that of a compare-and-swap.
    pub fn apply(self, old: u64, operand: u64, replacement: u64) -> u64 {
        let width = Width::of(self.ty);
        let (old, operand) = (old & width.mask, operand & width.mask);
        if self.ty.format().is_some() {
            let detail = if self.operator == Operator::Max { float::MAXIMUM } else { 0 };
            let mode = Mode { flush: self.flush, detail, ..Mode::of(self.ty) };
            let op = if self.operator == Operator::Add { float::add } else { float::extreme };
            return float::elementwise(old, operand, 0, &mode, op);
        }
        let new = match self.operator {
            Operator::Add => old.wrapping_add(operand),
            Operator::Min if width.key(operand) < width.key(old) => operand,
            Operator::Max if width.key(operand) > width.key(old) => operand,
            Operator::And => old & operand,
            Operator::Or => old | operand,
            Operator::Xor => old ^ operand,
            Operator::Increment if old >= operand => 0,
            Operator::Increment => old + 1,
            Operator::Decrement if old == 0 || old > operand => operand,
            Operator::Decrement => old - 1,
            Operator::Exchange => operand,
            Operator::Arrive { drops } => mbarrier::arrive(old, operand, drops),
            Operator::CompareSwap if old == operand => replacement,
            Operator::Min | Operator::Max | Operator::CompareSwap => old,
        };
        new & width.mask
    }
}

/// A read-modify-write operation with each lane's operands.
#[derive(Clone, Copy, Debug)]
pub struct Atomic<'a> {
    pub(crate) operation: Operation,
    pub(crate) operands: &'a Row,
    pub(crate) replacements: &'a Row,
}

impl Atomic<'_> {
    /// The value that `lane` leaves in memory that held `old` (zero-extended). Pure, so it can be retried
    /// in a compare-and-swap loop.
    pub fn apply(&self, lane: usize, old: u64) -> u64 {
        self.operation.apply(old, self.operands[lane], self.replacements[lane])
    }

    /// Whether `lane` writes at all on finding `old`: false only for a compare-and-swap that fails.
    pub fn writes(&self, lane: usize, old: u64) -> bool {
        self.operation.operator != Operator::CompareSwap
            || (old ^ self.operands[lane]) & Width::of(self.operation.ty).mask == 0
    }
}

/// The operation of a `multimem.ld_reduce`.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    /// On one element, never a pair.
    pub(crate) operation: Operation,
    pub(crate) elements: u8,
    /// `.acc::f32`.
    pub(crate) accumulate_wide: bool,
}

impl Reduction {
    /// Combines the bytes that one lane read from each member, in the order given.
    pub fn fold(&self, members: &[u128]) -> u128 {
        let ty = self.operation.ty;
        (0..self.elements).fold(0, |result, index| {
            let shift = index * ty.bits;
            let values = members.iter().map(|member| (member >> shift) as u64 & Width::of(ty).mask);
            let folded = match ty.format() {
                Some(format) if self.accumulate_wide => {
                    let sum = values.map(|bits| format.decode(bits) as f32).reduce(|sum, value| sum + value);
                    sum.map(|sum| format.encode(sum.into(), Round::Nearest))
                }
                _ => values.reduce(|folded, value| self.operation.apply(folded, value, 0)),
            };
            result | u128::from(folded.unwrap_or(0)) << shift
        })
    }
}
