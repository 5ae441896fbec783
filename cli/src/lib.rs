//! The symgpu program.
