//! A device, and the one record that all its users share.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::memory::pool::{Pool, Space};
use crate::raw::Ordinal;
use crate::{DeviceInfo, Platform, Result};

/// One GPU. Clones are cheap, and what was made on it keeps working after the last clone is dropped.
#[derive(Clone)]
pub struct Device(pub(super) Arc<Card>);

pub(super) struct Card {
    platform: Platform,
    ordinal: Ordinal,
    info: DeviceInfo,
    device_pool: Arc<Pool>,
    pinned_pool: Arc<Pool>,
    extensions: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

impl Card {
    pub(super) fn open(platform: &Platform, ordinal: Ordinal) -> Result<Self> {
        let _span = tracing::debug_span!("open a device", ordinal).entered();
        let info = platform.backend().device_info(ordinal)?;
        Ok(Self {
            platform: platform.clone(),
            ordinal,
            device_pool: Pool::new(platform, ordinal, Space::Device, info.total_memory),
            pinned_pool: Pool::new(platform, ordinal, Space::Pinned, isize::MAX as u64),
            info,
            extensions: Mutex::default(),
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
        let mut extensions = self.0.extensions.lock();
        if let Some(found) = extensions.iter().find_map(|any| any.clone().downcast().ok()) {
            return found;
        }
        let made = Arc::new(T::default());
        extensions.push(made.clone());
        made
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

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} device {} ({})", self.platform().name(), self.ordinal(), self.info().name)
    }
}
