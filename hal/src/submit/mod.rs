//! Queueing one piece of work, with a record of what it uses.

pub(crate) mod arguments;
pub(crate) mod enqueue;
pub(crate) mod foreign;
pub(crate) mod usage;

pub(crate) use arguments::{Argument, Arguments, MAX_ARGUMENT_BYTES};
pub(crate) use usage::{Kept, Usage};
