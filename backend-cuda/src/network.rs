//! Collectives between machines.

use symgpu_hal::raw::Network;

use crate::Cuda;

impl Network for Cuda {}
