//! Queueing on whichever native stream a caller names with each call.

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::{Arc, OnceLock};
use std::thread::ThreadId;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use symgpu_base::error::Result;

use crate::device::Device;
use crate::raw::RawStream;
use crate::stream::queue::{Queue, Stream};

/// Nobody says when a stream is destroyed, so the later ones are forgotten once there are this many.
const MOST_STREAMS: usize = 256;

/// A handle, and for the per-thread stream its thread.
type Key = (u64, Option<ThreadId>);

/// The native streams that a device has met.
#[derive(Default)]
struct NativeStreams {
    /// These stay, so a call finds them with no lock. Most programs have no more.
    first: [OnceLock<(Key, Arc<Queue>)>; 8],
    later: Mutex<FxHashMap<Key, Arc<Queue>>>,
}

impl Device {
    /// Lets `body` queue work on any native stream: one that was created, the legacy one or the per-thread one.
    ///
    /// The work goes straight onto that stream, or into the graph that it is capturing. Nothing has to be kept
    /// between calls, and only the first call with a stream sets anything up.
    ///
    /// # Safety
    ///
    /// On this thread, `native` is a live stream of this device. `body` uses the stream on this thread only, and
    /// keeps no clone of it.
    #[track_caller]
    pub unsafe fn with_native_stream<R>(
        &self,
        native: u64,
        body: impl FnOnce(&Stream) -> Result<R>,
    ) -> Result<R> {
        let (backend, known) = (self.platform().backend(), self.extensions().get(NativeStreams::default));
        let thread = backend.is_per_thread_stream(native).then(|| std::thread::current().id());
        let key = (native, thread);
        if let Some((_, queue)) = known.first.iter().map_while(OnceLock::get).find(|(met, _)| *met == key) {
            // SAFETY: both handles outlive these copies, which are never dropped. Clones would show beside a launch.
            let stream = unsafe { Stream { device: ptr::read(self), queue: ptr::read(queue) } };
            return body(&ManuallyDrop::new(stream));
        }
        // SAFETY: the caller's promise.
        body(&unsafe { self.find_or_borrow(known, key) }?)
    }

    /// The caller makes the promise of [`with_native_stream`](Self::with_native_stream).
    #[track_caller]
    unsafe fn find_or_borrow(&self, known: &NativeStreams, key @ (native, thread): Key) -> Result<Stream> {
        if let Some(queue) = known.later.lock().get(&key) {
            return Ok(Stream { device: self.clone(), queue: queue.clone() });
        }
        let stream = self.platform().call("Device::with_native_stream", || {
            let raw = match thread {
                // A borrowed stream's handle is used only inside the calls on it, and so on this thread.
                Some(_) => RawStream { device: self.ordinal(), id: native },
                // SAFETY: the caller's promise.
                None => unsafe { self.platform().backend().adopt_stream(self.ordinal(), native) }?,
            };
            Stream::borrowing(self, raw, Box::new(()))
        })?;
        if !known.first.iter().any(|slot| slot.set((key, stream.queue.clone())).is_ok()) {
            let _forgotten;
            let mut later = known.later.lock();
            _forgotten = (later.len() >= MOST_STREAMS).then(|| std::mem::take(&mut *later));
            later.insert(key, stream.queue.clone());
        }
        Ok(stream)
    }
}
