//! Conversions to and from cudarc.
