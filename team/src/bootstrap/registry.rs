//! How ranks of one process find what they share.

use std::any::Any;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use symgpu_hal::Platform;

use crate::id::TeamId;

/// The id, and the address of the backend.
type Key = (TeamId, usize);

static SHARED: Mutex<Vec<(Key, Weak<dyn Any + Send + Sync>)>> = Mutex::new(Vec::new());

/// The `T` that goes by `id` on `platform`: a new one, unless another rank holds it.
pub(crate) fn shared<T: Any + Default + Send + Sync>(platform: &Platform, id: TeamId) -> Arc<T> {
    let key = (id, std::ptr::from_ref(platform.backend()).addr());
    let mut entries = SHARED.lock();
    entries.retain(|(_, entry)| entry.strong_count() > 0);
    let found =
        entries.iter().filter(|entry| entry.0 == key).find_map(|entry| entry.1.upgrade()?.downcast().ok());
    found.unwrap_or_else(|| {
        let made = Arc::new(T::default());
        entries.push((key, Arc::downgrade(&made) as Weak<_>));
        made
    })
}
