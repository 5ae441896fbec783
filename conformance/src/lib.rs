//! The contract of symgpu's backends, as tests.
//!
//! Each [`Case`] is written once against the safe API and checks a numbered rule of the contract. A [`Suite`]
//! runs the cases on a [`Target`] in worker processes, so it survives one that hangs, crashes or loses the
//! device.
//!
//! A backend's crate declares a test with `harness = false` and gives it this `main`:
//!
//! ```no_run
//! # fn open() -> symgpu_hal::Result<symgpu_hal::Platform> { unimplemented!() }
//! fn main() -> std::process::ExitCode {
//!     symgpu_conformance::Suite::new("mine", open).test_main()
//! }
//! ```

mod author;
mod case;
mod cases;
#[cfg(doctest)]
mod compile_fail;
#[cfg(feature = "mock")]
mod on_mock;
mod report;
mod run;
mod suite;
mod target;
mod test_main;

pub use case::Case;
pub use cases::cases;
#[cfg(feature = "mock")]
pub use on_mock::OnMock;
pub use report::{CaseResult, Outcome, Report};
pub use suite::Suite;
pub use target::{Job, Setup, Target};
pub use test_main::test_main;
