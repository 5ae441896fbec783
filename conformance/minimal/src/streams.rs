//! Streams as threads that run closures in order, and events as points that those threads pass.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use symgpu_hal::raw::{Address, Direction, Events, Ordinal, Pattern, Priority, RawEvent, RawStream, Streams};
use symgpu_hal::{Error, ErrorKind, Result};

use crate::Minimal;
use crate::memory::pointer;

type Work = Box<dyn FnOnce() + Send>;
pub type Queue = Sender<Work>;
/// One recording of an event, which is set when its stream gets there.
pub type Point = Arc<OnceLock<()>>;

/// Objects by the id in their handle.
pub struct Table<T>(Mutex<HashMap<u64, T>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Table<T> {
    fn add(&self, object: T) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let id = NEXT.fetch_add(1, Relaxed);
        self.set(id, object);
        id
    }

    fn set(&self, id: u64, object: T) {
        self.0.lock().unwrap().insert(id, object);
    }

    fn get(&self, id: u64) -> T {
        self.0.lock().unwrap()[&id].clone()
    }

    fn remove(&self, id: u64) -> Result<()> {
        self.0.lock().unwrap().remove(&id);
        Ok(())
    }
}

impl Minimal {
    fn queue(&self, stream: RawStream, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let sent = self.streams.get(stream.id).send(Box::new(work));
        sent.map_err(|_| Error::new(ErrorKind::DeviceLost, "the stream's thread has ended"))
    }
}

/// Safe code can make two streams race, so they touch memory only through atomics.
///
/// # Safety
///
/// The range is allocated for as long as the result is used.
unsafe fn bytes_at<'a>(address: Address, len: usize) -> &'a [AtomicU8] {
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(pointer(address).cast(), len) }
}

// SAFETY: each piece of work touches only the ranges that it was given.
unsafe impl Streams for Minimal {
    fn create_stream(&self, device: Ordinal, _: Priority) -> Result<RawStream> {
        let (queue, work) = mpsc::channel::<Work>();
        thread::Builder::new()
            .spawn(move || work.into_iter().for_each(|work| work()))
            .map_err(|error| Error::new(ErrorKind::System, format!("cannot start a stream: {error}")))?;
        Ok(RawStream { device, id: self.streams.add(queue) })
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        self.streams.remove(stream.id)
    }

    unsafe fn copy(
        &self,
        stream: RawStream,
        to: Address,
        from: Address,
        len: usize,
        _: Direction,
    ) -> Result<()> {
        self.queue(stream, move || {
            // SAFETY: the caller keeps both ranges until the work is done.
            let (to, from) = unsafe { (bytes_at(to, len), bytes_at(from, len)) };
            to.iter().zip(from).for_each(|(to, from)| to.store(from.load(Relaxed), Relaxed));
        })
    }

    unsafe fn fill(&self, stream: RawStream, to: Address, pattern: Pattern, count: usize) -> Result<()> {
        let element = match pattern {
            Pattern::U8(value) => vec![value],
            Pattern::U16(value) => value.to_ne_bytes().into(),
            Pattern::U32(value) => value.to_ne_bytes().into(),
        };
        self.queue(stream, move || {
            // SAFETY: the caller keeps the range until the work is done.
            let to = unsafe { bytes_at(to, count * element.len()) };
            to.iter().zip(element.iter().cycle()).for_each(|(to, &byte)| to.store(byte, Relaxed));
        })
    }
}

// SAFETY: a point is set by its stream's thread, after all earlier work.
unsafe impl Events for Minimal {
    fn create_event(&self, device: Ordinal, _timed: bool) -> Result<RawEvent> {
        Ok(RawEvent { device, id: self.events.add(Point::default()) })
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        self.events.remove(event.id)
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        // A new point, so that waits which are already queued keep the old one.
        let point = Point::default();
        self.events.set(event.id, point.clone());
        self.queue(stream, move || *point.get_or_init(|| ()))
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        let point = self.events.get(event.id);
        self.queue(stream, move || *point.wait())
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
        Ok(self.events.get(event.id).get().is_some())
    }
}
