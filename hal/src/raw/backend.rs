//! The trait that ties the others together.

use std::any::Any;

use super::{
    DeviceInfo, DmaQueues, Events, Graphs, Heaps, Host, Inspector, Link, LinkKind, Matmul, Memory, Modules,
    Multicast, Network, Ordinal, Streams, SystemHost, Uuid,
};
use crate::Result;

/// Runs a call while no work on a device waits for a peer or the host, so that it may wait for running kernels.
pub trait Quiescence {
    /// Runs `call` if that is so now, and otherwise does nothing.
    fn try_run(&self, call: &dyn Fn() -> Result<()>) -> Result<()>;

    /// Waits until that is so, or fails with the cause.
    fn run(&self, call: &dyn Fn() -> Result<()>) -> Result<()>;
}

/// A driver and its devices. [`Platform::new`](crate::Platform::new) puts the safe API on top.
///
/// [`Memory`], [`Streams`] and [`Events`] have required methods. The other traits may be left empty.
///
/// # Safety
///
/// The safe layer frees memory and hands out slices on this backend's word, so each trait must keep the
/// contract that it documents.
pub unsafe trait Backend:
    Memory
    + Streams
    + Events
    + Modules
    + Graphs
    + Heaps
    + Multicast
    + DmaQueues
    + Matmul
    + Network
    + Any
    + Send
    + Sync
{
    /// A short lower-case name, such as `mock`.
    fn name(&self) -> &str;

    /// The driver's version, in words.
    fn version(&self) -> String;

    /// How many devices are visible. It never changes.
    fn device_count(&self) -> usize;

    /// The device that the vendor's runtime has made current on this thread, or 0 if there is none.
    fn current_device(&self) -> Result<Ordinal> {
        Ok(0)
    }

    /// Describes a device.
    fn device_info(&self, device: Ordinal) -> Result<DeviceInfo>;

    /// Whether kernels on `device` can load, store and use atomics in segments of `peer`.
    fn can_access_peer(&self, device: Ordinal, peer: Ordinal) -> Result<bool> {
        Ok(device == peer)
    }

    /// How `device` is connected to `peer`.
    ///
    /// The default follows [`can_access_peer`](Self::can_access_peer). A backend overrides it if it knows the
    /// interconnect, or if it has links with peer access and no atomics.
    fn link(&self, device: Ordinal, peer: Ordinal) -> Result<Link> {
        let reaches = self.can_access_peer(device, peer)?;
        Ok(if device == peer { Link::SAME } else { Link::new(LinkKind::Unknown, reaches, reaches) })
    }

    /// How `device` is connected to a device that is hidden from this process, as by `CUDA_VISIBLE_DEVICES`.
    ///
    /// With `None`, a team tries peer access and does not rely on native atomics.
    fn link_to_hidden(&self, _device: Ordinal, _peer: Uuid) -> Option<Link> {
        None
    }

    /// Lets the backend do what would wait for running kernels if it were left until it is needed, such as growing a
    /// driver's pools. On a device that has had a team, it is called before each stream or graph is made.
    fn maintain(&self, _device: Ordinal, _quiet: &dyn Quiescence) -> Result<()> {
        Ok(())
    }

    /// The clock, the threads and the blocking that the safe layer uses. A simulator replaces them.
    fn host(&self) -> &dyn Host {
        &SystemHost
    }

    /// Hooks for a backend that checks programs. The answer never changes.
    fn inspector(&self) -> Option<&dyn Inspector> {
        None
    }
}
