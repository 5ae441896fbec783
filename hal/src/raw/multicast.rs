//! Hardware multicast: one address that stands for a segment on each of several devices.

use super::{Address, Exported, Ordinal, RawMulticast, RawSegment, Sharing, lacks};
use crate::Result;

const CAPABILITY: &str = "hardware multicast";

/// Multicast groups. Every method is optional; without them, multicast is emulated over peer pointers.
///
/// **Order of set-up.** One rank creates the group and exports it, and other processes import it. Every rank
/// adds its device. *All ranks agree.* Every rank binds its segment and maps the group. *All agree again.*
/// Binding and mapping may block until every device is added, which the first agreement rules out.
///
/// **Lifetime.** A binding lasts until it is undone or the group is gone, also after its process has ended.
///
/// **Access.** Only `multimem` instructions may use the mapped address.
///
/// Undoing any step may wait as a [free](super::Memory) does.
///
/// # Safety
///
/// An access to the mapped address touches the same offset of each bound segment, and nothing else.
pub unsafe trait Multicast {
    /// The size that a group over `devices` devices is a multiple of. Segments can have that size too.
    fn multicast_granularity(&self, _device: Ordinal, _devices: usize, _sharing: Sharing) -> Result<usize> {
        lacks(CAPABILITY)
    }

    /// The multiple of that size at which groups are fastest.
    fn recommended_multicast_granularity(
        &self,
        device: Ordinal,
        devices: usize,
        sharing: Sharing,
    ) -> Result<usize> {
        self.multicast_granularity(device, devices, sharing)
    }

    /// Creates a group for `devices` distinct devices.
    fn create_multicast(
        &self,
        _device: Ordinal,
        _devices: usize,
        _bytes: usize,
        _sharing: Sharing,
    ) -> Result<RawMulticast> {
        lacks(CAPABILITY)
    }

    /// Exports a group that was created with [`Sharing::Machine`].
    ///
    /// # Safety
    ///
    /// The group is live.
    unsafe fn export_multicast(&self, _group: RawMulticast) -> Result<Exported> {
        lacks(CAPABILITY)
    }

    /// Imports another process's group.
    ///
    /// # Safety
    ///
    /// `exported` came from this backend's export of a group.
    unsafe fn import_multicast(&self, _device: Ordinal, _exported: &Exported) -> Result<RawMulticast> {
        lacks(CAPABILITY)
    }

    /// Adds a device to the group, once.
    ///
    /// # Safety
    ///
    /// The group is live.
    unsafe fn add_multicast_device(&self, _group: RawMulticast, _device: Ordinal) -> Result<()> {
        lacks(CAPABILITY)
    }

    /// Binds a whole segment, of the group's size, as its device's copy.
    ///
    /// # Safety
    ///
    /// Both are live, and every device has been added.
    unsafe fn bind_multicast(&self, _group: RawMulticast, _segment: RawSegment, _bytes: usize) -> Result<()> {
        lacks(CAPABILITY)
    }

    /// Undoes [`bind_multicast`](Self::bind_multicast), with the same arguments.
    ///
    /// # Safety
    ///
    /// No work of any rank uses the group.
    unsafe fn unbind_multicast(
        &self,
        _group: RawMulticast,
        _segment: RawSegment,
        _bytes: usize,
    ) -> Result<()> {
        lacks(CAPABILITY)
    }

    /// Maps the whole group for `device`.
    ///
    /// # Safety
    ///
    /// The group is live, and every device has been added.
    unsafe fn map_multicast(&self, _group: RawMulticast, _bytes: usize, _device: Ordinal) -> Result<Address> {
        lacks(CAPABILITY)
    }

    /// Undoes [`map_multicast`](Self::map_multicast).
    ///
    /// # Safety
    ///
    /// The arguments repeat that call and its result, and no queued work or graph uses the mapping.
    unsafe fn unmap_multicast(
        &self,
        _group: RawMulticast,
        _bytes: usize,
        _device: Ordinal,
        _address: Address,
    ) -> Result<()> {
        lacks(CAPABILITY)
    }

    /// Gives up a group that was created or imported.
    ///
    /// # Safety
    ///
    /// This process's mappings and bindings are gone, and the handle is not used again.
    unsafe fn release_multicast(&self, _group: RawMulticast) -> Result<()> {
        lacks(CAPABILITY)
    }
}
