//! Collectives. A call is checked and becomes a [`Request`](request::Request), and a [route](route) turns that
//! into launches of the kernels in `device/collective`.

mod abi;
mod bulk;
mod communicator;
mod dma;
mod layout;
mod multicast;
mod options;
mod packets;
mod point_to_point;
mod reduction;
mod request;
mod route;
mod session;
mod spanning;
mod state;
mod turn;

pub use communicator::Communicator;
pub use options::{Algorithm, Collective, CommunicatorOptions};
pub use reduction::{DataType, Reduce, ReduceAs, Reducible, Reduction};
