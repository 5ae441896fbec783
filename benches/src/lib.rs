//! The size sweeps behind `symgpu bench` and `symgpu tune`, and their plots.

mod plot;
mod size;
mod sweep;

pub use plot::{Series, plot};
pub use size::Size;
pub use sweep::{Op, Row, Sweep, Tuned, tune};
