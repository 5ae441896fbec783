//! The arithmetic of atomics and multicast reductions, as pure functions.

/// A read-modify-write operation with each lane's operands.
#[derive(Clone, Copy, Debug)]
pub struct Atomic<'a>(&'a ());

impl Atomic<'_> {
    /// The value that `lane` leaves in memory that held `old` (zero-extended). Pure, so it can be retried
    /// in a compare-and-swap loop.
    pub fn apply(&self, _lane: usize, _old: u64) -> u64 {
        unimplemented!()
    }

    /// Whether `lane` writes at all on finding `old`: false only for a compare-and-swap that fails.
    pub fn writes(&self, _lane: usize, _old: u64) -> bool {
        unimplemented!()
    }
}

/// The operation of a `multimem.ld_reduce`.
#[derive(Clone, Copy, Debug)]
pub struct Reduction(());

impl Reduction {
    /// Combines the bytes that one lane read from each member, in the order given.
    pub fn fold(&self, _members: &[u128]) -> u128 {
        unimplemented!()
    }
}
