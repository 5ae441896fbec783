//! The CUDA and ROCm backends against a driver that is absent, wrong or failing.

mod bad_input;
mod child;
mod contract;
mod copies;
mod network;
mod proxy;
mod rig;
mod sdma;
mod set_up;
mod transports;
