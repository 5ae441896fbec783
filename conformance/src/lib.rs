//! The contract of symgpu's backends, as tests.
