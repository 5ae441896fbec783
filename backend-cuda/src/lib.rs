//! The CUDA backend of symgpu.
