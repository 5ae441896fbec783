//! Matrix multiply.
