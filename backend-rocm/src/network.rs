//! Collectives between machines.

use symgpu_hal::raw::Network;

use crate::Rocm;

impl Network for Rocm {}
