//! The PTX interpreter behind symgpu's mock.
