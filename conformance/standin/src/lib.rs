//! A stand-in for the CUDA and HIP drivers, for tests.
