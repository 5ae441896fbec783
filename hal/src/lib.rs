//! The backend traits of symgpu, and the safe API above them.
