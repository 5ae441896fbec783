//! Matrix multiply: describing one, checking it, choosing an algorithm and queueing it.

mod describe;
mod matrix;
mod plan;
mod tune;

pub use describe::Matmul;
pub use matrix::{Matrix, MatrixElement, MatrixMut};

pub use crate::raw::Activation;
