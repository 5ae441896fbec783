//! Benchmarks and size sweeps for symgpu.
