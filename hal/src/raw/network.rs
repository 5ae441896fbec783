//! Messages between machines, an optional capability.

use super::{Address, Ordinal, RawNetwork, RawStream, lacks};
use crate::Result;

/// One message of an [`exchange`](Network::exchange).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawMessage {
    /// The other end, which is never this rank.
    pub peer: usize,
    /// Its bytes, in device, segment or pinned memory.
    pub address: Address,
    /// How many there are. Both ends give the same number.
    pub bytes: usize,
}

/// The vendor's engine for moving device memory between machines. Every method is optional.
///
/// The safe layer builds the collectives from messages, so an engine does no arithmetic. No call waits for a
/// peer: the safe layer polls, within its own deadline. Several networks may be open on one device.
///
/// **Ordering.** Messages between two ranks match in the order in which they were queued.
pub trait Network {
    /// The engine's name and version, or why it cannot be loaded and how to get it.
    fn network_engine(&self) -> Result<String> {
        lacks("network engine")
    }

    /// Makes the id, of at most 256 bytes, that all ranks of one network then open it with.
    fn network_id(&self) -> Result<Vec<u8>> {
        lacks("network engine")
    }

    /// Starts to join a network. It is ready when [`poll_network`](Self::poll_network) says so.
    fn open_network(&self, _device: Ordinal, _id: &[u8], _rank: usize, _size: usize) -> Result<RawNetwork> {
        lacks("network engine")
    }

    /// Whether the host's part of the last call is done. An error is the network's failure, also one that
    /// arose later, such as a lost connection. Another thread may call it at any time.
    ///
    /// # Safety
    ///
    /// The network is open.
    unsafe fn poll_network(&self, _network: RawNetwork) -> Result<bool> {
        lacks("network engine")
    }

    /// Starts to queue messages that all progress together, as one piece of work, which can be captured. It is on
    /// the stream once [`poll_network`](Self::poll_network) returns `true`.
    ///
    /// # Safety
    ///
    /// The network is open and ready, and the ranges stay valid until the work is done.
    unsafe fn exchange(
        &self,
        _network: RawNetwork,
        _stream: RawStream,
        _sends: &[RawMessage],
        _receives: &[RawMessage],
    ) -> Result<()> {
        lacks("network engine")
    }

    /// Ends all of the network's queued work, and makes later calls fail. It may wait for that work, and may be
    /// called more than once, from any thread.
    ///
    /// # Safety
    ///
    /// The network is open.
    unsafe fn abort_network(&self, _network: RawNetwork) -> Result<()> {
        lacks("network engine")
    }

    /// Gives a network up, aborted or not, without waiting for a peer. It may wait as a [free](super::Memory) does.
    ///
    /// # Safety
    ///
    /// No queued work or graph uses it, and the handle is not used again.
    unsafe fn close_network(&self, _network: RawNetwork) -> Result<()> {
        lacks("network engine")
    }
}
