use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::sleep;
use std::time::Duration;

use symgpu_hal::raw::{Address, Backend, Host, Layer, Layered, Ordinal, SystemHost};
use symgpu_hal::{Platform, Result, Uncached};
use symgpu_mock::Mock;

use crate::child;

const STATUS: i32 = 42;

static HAS_SHUT_DOWN: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> i32;
}

extern "C" fn shut_down() {
    HAS_SHUT_DOWN.store(true, SeqCst);
    sleep(Duration::from_millis(50));
}

/// A driver that crashes if it is called once its exit handler has begun.
struct Fragile(Platform);

// SAFETY: every call reaches the inner backend unchanged.
unsafe impl Layer for Fragile {
    fn inner(&self) -> &dyn Backend {
        self.0.backend()
    }

    fn host(&self) -> &dyn Host {
        &SystemHost
    }

    unsafe fn free(&self, device: Ordinal, address: Address) -> Result<()> {
        sleep(Duration::from_millis(2));
        if HAS_SHUT_DOWN.load(SeqCst) {
            std::process::abort();
        }
        // SAFETY: the caller's promise.
        unsafe { self.inner().free(device, address) }
    }
}

#[test]
fn a_process_exits_while_memory_is_being_freed_or_a_callback_blocks() -> Result<()> {
    let Some(task) = child::task() else {
        for task in ["freeing", "blocked"] {
            assert_eq!(child::run(task, &[]).status.code(), Some(STATUS), "{task}");
        }
        return Ok(());
    };
    atexit(shut_down);
    let device = Platform::new(Arc::new(Layered(Fragile(Mock::new().devices(1).platform()?)))).device(0)?;
    let (stream, _from_the_driver) = (device.stream()?, Uncached::enter());
    if task == "blocked" {
        let (started, start) = mpsc::channel();
        stream.callback(move |_| {
            started.send(()).unwrap();
            sleep(Duration::from_secs(3600));
        })?;
        start.recv().unwrap();
    }
    let _queued = (stream.zeros::<u8>(100)?, stream.record()?);
    // More than can be freed in the time that the exit allows.
    drop((0..1000).map(|_| device.alloc::<u8>(1)).collect::<Result<Vec<_>>>()?);
    sleep(Duration::from_millis(10));
    std::process::exit(STATUS)
}
