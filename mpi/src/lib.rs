//! Teams and a network engine for symgpu over MPI.
