//! Matrix multiplication.

use symgpu_hal::raw::Matmul;

use crate::Cuda;

impl Matmul for Cuda {}
