//! Multi-GPU code in safe Rust.
