//! A map from types to shared values.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;

/// One value of each type, made on first use.
#[derive(Debug, Default)]
pub struct Extensions(Mutex<Vec<Arc<dyn Any + Send + Sync>>>);

impl Extensions {
    /// The one `T`, which `make` gives if there is none yet.
    pub fn get<T: Send + Sync + 'static>(&self, make: impl FnOnce() -> T) -> Arc<T> {
        let mut values = self.0.lock();
        let found = values.iter().find(|any| any.is::<T>()).and_then(|any| any.clone().downcast().ok());
        found.unwrap_or_else(|| {
            let made = Arc::new(make());
            values.push(made.clone());
            made
        })
    }
}
