//! Teams of ranks and their symmetric heaps.
