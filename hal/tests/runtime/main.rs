//! What no conformance case can show: executors, tuning, tracing and the process's exit, on the mock.

mod awaiting;
mod child;
mod exit;
mod housekeeping;
mod lifetimes;
mod spans;
mod submit_lock;
mod transfers;
mod tuning;
