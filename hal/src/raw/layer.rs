//! Wrapping a backend to change a few of its calls.
