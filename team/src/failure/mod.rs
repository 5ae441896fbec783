//! Noticing that a team has failed while none of its hosts is in a call.

pub(crate) mod exit;
pub(crate) mod watchdog;
