//! Puts, gets and remote atomics.
