//! The device header and the collectives of symgpu.
