//! How the ranks of a team reach each other on one machine.

use symgpu_hal::LinkKind;

use crate::options::NodeTransport;
use crate::team::handle::Team;

/// Each answer is the same on all ranks of a machine, and never changes.
impl Team {
    /// Where the symmetric heap is: [`Peer`](NodeTransport::Peer) or [`Host`](NodeTransport::Host).
    #[inline]
    pub fn transport(&self) -> NodeTransport {
        self.0.heap.factory.interconnect.transport
    }

    /// Why the team has that transport, in words.
    pub fn transport_reason(&self) -> &str {
        &self.0.heap.factory.interconnect.reason
    }

    /// The slowest kind of link that data crosses between two ranks. Through host memory that is PCIe.
    pub fn link_kind(&self) -> LinkKind {
        self.0.heap.factory.interconnect.slowest
    }

    /// Whether atomic instructions on symmetric memory are atomic among all ranks.
    ///
    /// Where they are not, signals that add and the atomics of the device header take a lock, which is slower.
    #[inline]
    pub fn has_native_atomics(&self) -> bool {
        self.0.heap.factory.interconnect.native_atomics
    }
}
