use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use symgpu_hal::extend::Usage;
use symgpu_hal::raw::{Backend, Layer, Layered, RawMulticast, RawSegment};
use symgpu_hal::{Platform, Result};
use symgpu_mock::{Checks, Mock};
use symgpu_team::{MulticastBuffer, MulticastOptions, Team};

/// Counts the segments that are released while they are bound to a group.
struct Bindings {
    inner: Platform,
    bound: Mutex<Vec<RawSegment>>,
    released_early: Arc<AtomicUsize>,
}

// SAFETY: every call reaches the inner backend unchanged.
unsafe impl Layer for Bindings {
    fn inner(&self) -> &dyn Backend {
        self.inner.backend()
    }

    unsafe fn bind_multicast(&self, group: RawMulticast, segment: RawSegment, bytes: usize) -> Result<()> {
        self.bound.lock().unwrap().push(segment);
        // SAFETY: the caller's promise.
        unsafe { self.inner().bind_multicast(group, segment, bytes) }
    }

    unsafe fn unbind_multicast(&self, group: RawMulticast, segment: RawSegment, bytes: usize) -> Result<()> {
        self.bound.lock().unwrap().retain(|bound| *bound != segment);
        // SAFETY: the caller's promise.
        unsafe { self.inner().unbind_multicast(group, segment, bytes) }
    }

    unsafe fn release_segment(&self, segment: RawSegment) -> Result<()> {
        let is_bound = self.bound.lock().unwrap().contains(&segment);
        self.released_early.fetch_add(is_bound.into(), Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { self.inner().release_segment(segment) }
    }
}

#[test]
fn a_segment_is_unbound_before_it_is_released_while_frees_are_put_off() -> Result<()> {
    let (inner, released_early) = (Mock::new().devices(2).checks(Checks::none()).platform()?, Arc::default());
    let layer = Bindings { inner, bound: Mutex::default(), released_early: Arc::clone(&released_early) };
    let platform = Platform::new(Arc::new(Layered(layer)));
    let (stream, hardware) = (platform.device(0)?.stream()?, MulticastOptions::new().require_hardware());
    for _ in 0..20 {
        let buffers = Team::threads(&platform, 2, |team| MulticastBuffer::<u32>::new(&team, 1, hardware))?;
        let is_settled = AtomicBool::new(false);
        std::thread::scope(|scope| {
            // Each call puts off the frees that are tried during it, so that later ones can overtake them.
            scope.spawn(|| {
                while !is_settled.load(Ordering::Relaxed) {
                    stream.submit("a wait", Usage::new().may_wait(), |_, _| Ok(())).unwrap();
                    stream.synchronize().unwrap();
                }
            });
            drop(buffers);
            let settled = platform.settle(Duration::from_secs(60));
            is_settled.store(true, Ordering::Relaxed);
            settled
        })?;
    }
    assert_eq!(released_early.load(Ordering::Relaxed), 0);
    Ok(())
}
