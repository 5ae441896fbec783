//! A device, and the one record that all its users share.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use symgpu_base::error::{Error, Result};
use symgpu_base::extensions::Extensions;

use crate::allocator::{Allocation, Pool, Space};
use crate::lifetime::Place;
use crate::platform::Platform;
use crate::raw::{DeviceInfo, Link, Ordinal};

/// One GPU. Clones are cheap, and what was made on it keeps working after the last clone is dropped.
#[derive(Clone, derive_more::Debug)]
#[debug("{} device {} ({})", self.platform().name(), self.ordinal(), self.info().name)]
pub struct Device(Arc<DeviceState>);

struct DeviceState {
    platform: Platform,
    ordinal: Ordinal,
    info: DeviceInfo,
    device_pool: Arc<Pool>,
    pinned_pool: Arc<Pool>,
    /// What views of raw pointers borrow, so that making one allocates nothing.
    unowned: Arc<Allocation>,
    extensions: Extensions,
}

/// The devices of a platform that are open, by ordinal.
struct OpenDevices(Vec<Mutex<Weak<DeviceState>>>);

impl Platform {
    /// Opens a device. Opening it again gives the same one, with the same caches.
    #[track_caller]
    pub fn device(&self, ordinal: usize) -> Result<Device> {
        self.call("Platform::device", || {
            let (name, count) = (self.name(), self.device_count());
            let open = self.extension(|| OpenDevices((0..count).map(|_| Mutex::default()).collect()));
            let Some(slot) = open.0.get(ordinal) else {
                return Err(Error::invalid(format!(
                    "there is no device {ordinal}: the {name} backend sees {count}, numbered from 0"
                )));
            };
            let mut slot = slot.lock();
            if let Some(state) = slot.upgrade() {
                return Ok(Device(state));
            }
            let _span = tracing::debug_span!("open a device", ordinal).entered();
            let info = self.backend().device_info(ordinal)?;
            let state = Arc::new(DeviceState {
                platform: self.clone(),
                ordinal,
                device_pool: Pool::new(self, ordinal, Space::Device, info.total_memory),
                pinned_pool: Pool::new(self, ordinal, Space::Pinned, isize::MAX as u64),
                unowned: Allocation::unowned(self, Place::Device(ordinal)),
                info,
                extensions: Extensions::default(),
            });
            *slot = Arc::downgrade(&state);
            Ok(Device(state))
        })
    }

    /// The device that `cudaSetDevice` or `hipSetDevice` has chosen on this thread, or else the first.
    #[track_caller]
    pub fn current_device(&self) -> Result<Device> {
        self.call("Platform::current_device", || self.device(self.backend().current_device()?))
    }

    /// How `device` is connected to `peer`: the interconnect, peer access and native atomics.
    #[track_caller]
    pub fn link(&self, device: usize, peer: usize) -> Result<Link> {
        self.call("Platform::link", || {
            self.device(device.max(peer))?;
            self.backend().link(device, peer)
        })
    }
}

impl Device {
    /// The platform that it belongs to.
    #[inline]
    pub fn platform(&self) -> &Platform {
        &self.0.platform
    }

    /// Its position among the visible devices.
    #[inline]
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// What it is and what it can hold.
    #[inline]
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// The one `T` of this device, made on first use: a place for a library's kernels or plans.
    ///
    /// A `T` may hold buffers, modules and kernels. One that holds a `Device` or a `Stream` is never dropped.
    pub fn extension<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        self.extensions().get(T::default).clone()
    }

    pub(crate) fn extensions(&self) -> &Extensions {
        &self.0.extensions
    }

    #[inline]
    pub(crate) fn unowned(&self) -> &Arc<Allocation> {
        &self.0.unowned
    }

    #[inline]
    pub(crate) fn pool(&self, space: Space) -> &Arc<Pool> {
        match space {
            Space::Device => &self.0.device_pool,
            Space::Pinned => &self.0.pinned_pool,
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}
