//! The ROCm backend of symgpu.
