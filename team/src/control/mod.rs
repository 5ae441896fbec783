//! The memory that the hosts of a machine share: the team's failure, and collective calls between hosts.

pub(crate) mod agreement;
pub(crate) mod block;
pub(crate) mod health;
pub(crate) mod report;
pub(crate) mod shared_memory;
