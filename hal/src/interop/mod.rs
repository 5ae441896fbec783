//! Working beside other libraries: their streams, events and memory here, and ours there.
//!
//! A native handle is the driver's own, as a `u64`.

mod callers_stream;
mod memory;
mod streams;
