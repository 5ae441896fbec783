//! Working beside other HIP libraries.
