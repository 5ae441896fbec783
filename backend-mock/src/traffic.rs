//! Counting the bytes that cross each device's links.

use symgpu_hal::raw::Ordinal;

use crate::memory::{Backing, Kind};

/// The bytes that one device has moved over its links: payload only, with no headers or requests.
///
/// A load counts as bytes sent by the memory's owner, and so does each poll of a remote word. A multicast store is
/// sent once and received by every device of the group. A load-reduce is sent by all and received once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Bytes to other devices, or to the switch.
    pub sent: u64,
    /// Bytes from other devices, or from the switch.
    pub received: u64,
    /// Bytes written to host memory.
    pub to_host: u64,
    /// Bytes read from host memory.
    pub from_host: u64,
}

impl Traffic {
    /// The load on the busier direction of the link to the other devices.
    pub fn link_bytes(&self) -> u64 {
        self.sent.max(self.received)
    }

    fn add(&mut self, other: Self) {
        self.sent += other.sent;
        self.received += other.received;
        self.to_host += other.to_host;
        self.from_host += other.from_host;
    }
}

/// One end of a transfer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Endpoint {
    Device(Ordinal),
    Host,
    Switch,
}

impl Endpoint {
    pub fn of(memory: &Backing) -> Self {
        if memory.kind == Kind::Pinned { Self::Host } else { Self::Device(memory.device) }
    }
}

/// Adds a transfer to `counts`, which is indexed by device and grows as needed.
pub(crate) fn count(counts: &mut Vec<Traffic>, from: Endpoint, to: Endpoint, bytes: u64) {
    if let Endpoint::Device(device) = from {
        let traffic = entry(counts, device);
        *if to == Endpoint::Host { &mut traffic.to_host } else { &mut traffic.sent } += bytes;
    }
    if let Endpoint::Device(device) = to {
        let traffic = entry(counts, device);
        *if from == Endpoint::Host { &mut traffic.from_host } else { &mut traffic.received } += bytes;
    }
}

fn entry(counts: &mut Vec<Traffic>, device: Ordinal) -> &mut Traffic {
    if counts.len() <= device {
        counts.resize(device + 1, Traffic::default());
    }
    &mut counts[device]
}

impl crate::Operation {
    /// The traffic of `operations` together, indexed by device. It ends at the last device that has any.
    pub fn total_traffic<'a>(operations: impl IntoIterator<Item = &'a Self>) -> Vec<Traffic> {
        let mut total = Vec::new();
        for (device, traffic) in
            operations.into_iter().flat_map(|operation| operation.traffic.iter().enumerate())
        {
            entry(&mut total, device).add(*traffic);
        }
        total
    }
}
