//! Matrix multiply: describing one, checking it, choosing an algorithm and queueing it.

pub(crate) mod describe;
pub(crate) mod matrix;
pub(crate) mod plan;
pub(crate) mod tune;
