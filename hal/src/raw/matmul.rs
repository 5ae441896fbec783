//! Matrix multiply, an optional capability.

/// Matrix multiply through a vendor's library. Every method is optional.
pub trait Matmul {}
