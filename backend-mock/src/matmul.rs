//! Matrix multiply on the host, as stream work.

use symgpu_hal::raw::Matmul;

use crate::MockBackend;

impl Matmul for MockBackend {}
