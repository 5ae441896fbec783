//! What no conformance case can show of teams, on the mock.

mod machines;
mod teardown;
