//! The machine's own features. The contract that it shares with real backends is the conformance suite's.

mod deadlocks;
mod false_alarms;
mod faults;
mod free;
mod memory;
mod multicast;
mod schedules;
mod sdma;
mod stand_ins;
mod support;
mod trace;
