//! Stopping the library's threads before the driver shuts down.
//!
//! A driver tears itself down in an exit handler, and can crash if another thread is calling it. Ours is
//! registered later, so it runs first: it waits for each thread to reach its next wait or deferred call, and stay there.

use std::cell::Cell;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

/// A thread that is stuck in the driver or in a user's callback does not hold up the exit for longer.
const LONGEST_DELAY: Duration = Duration::from_millis(500);

static IS_EXITING: AtomicBool = AtomicBool::new(false);
static RUNNING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_SERVICE: Cell<bool> = const { Cell::new(false) };
}

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> i32;
}

extern "C" fn stop_services() {
    IS_EXITING.store(true, Ordering::SeqCst);
    let start = Instant::now();
    while RUNNING.load(Ordering::SeqCst) > 0 && start.elapsed() < LONGEST_DELAY {
        thread::sleep(Duration::from_micros(100));
    }
}

/// Makes `body` that of a thread which stops at exit.
pub(crate) fn stoppable(body: Box<dyn FnOnce() + Send>) -> Box<dyn FnOnce() + Send> {
    struct Running;
    impl Drop for Running {
        fn drop(&mut self) {
            RUNNING.fetch_sub(1, Ordering::SeqCst);
        }
    }
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| {
        atexit(stop_services);
    });
    Box::new(move || {
        IS_SERVICE.set(true);
        RUNNING.fetch_add(1, Ordering::SeqCst);
        let _running = Running;
        stop_if_exiting();
        body();
    })
}

/// Never returns, on one of the library's threads, once the process has begun to exit.
#[inline]
pub fn stop_if_exiting() {
    if IS_EXITING.load(Ordering::SeqCst) && IS_SERVICE.get() {
        RUNNING.fetch_sub(1, Ordering::SeqCst);
        loop {
            thread::park();
        }
    }
}
