//! Matrix multiplication.

use symgpu_hal::raw::Matmul;

use crate::Rocm;

impl Matmul for Rocm {}
