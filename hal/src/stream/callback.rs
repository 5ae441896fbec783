//! Host code as a piece of a stream's work.
//!
//! A driver's own callbacks may not call the driver, and a simulator cannot schedule them. Ours run on a thread
//! of the library, while the stream waits for a word that the thread then sets.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use symgpu_base::error::{Error, ErrorKind, Result};

use crate::memory::words::HostWords;
use crate::raw::WordOp;
use crate::stream::event::Event;
use crate::stream::queue::{Stream, during_capture};
use crate::submit::Usage;
use crate::timeline::ErrorState;

/// The stream-wait flag that holds a stream at each callback.
pub(crate) struct CallbackFlag {
    /// The number of the last callback that has run.
    passed: HostWords,
    has_panicked: AtomicBool,
}

impl ErrorState for CallbackFlag {
    fn check(&self) -> Result<()> {
        if !self.has_panicked.load(Ordering::Acquire) {
            return Ok(());
        }
        let cause =
            "a callback on the stream panicked, and the work after it ran all the same; queue that again";
        Err(Error::new(ErrorKind::InvalidState, cause))
    }

    fn is_abandoned(&self) -> bool {
        true
    }

    fn timeout(&self) -> Duration {
        Duration::ZERO
    }
}

impl Stream {
    /// Queues host code. It runs after the work before it, whose outcome it is given, and later work waits for it.
    ///
    /// A platform's callbacks share one thread. One may call symgpu, but must not load code, or wait for work that
    /// stands behind a callback. If it panics, the next wait for the stream fails. It cannot be captured.
    #[track_caller]
    pub fn callback(&self, body: impl FnOnce(Result<()>) + Send + 'static) -> Result<()> {
        self.platform().call("Stream::callback", || {
            self.refuse_capture()?;
            let (timeline, flag) = (self.timeline(), self.flag()?);
            let error_state: Arc<dyn ErrorState> = flag.clone();
            let mut usage = Usage::new();
            flag.passed.add_to(usage.may_wait().depend_on(&error_state));
            let mut before = None;
            let number = timeline.submit(&usage, |state| {
                if state.is_capturing() {
                    return Err(during_capture());
                }
                let number = state.submitted;
                let event = timeline.record_event(state)?;
                let event = before.insert(self.queued_event(event, number - 1));
                let wait = [WordOp::WaitAtLeast(flag.passed.address(0), number)];
                // SAFETY: `usage` keeps the word, and the notifier or the error path below sets it.
                unsafe { timeline.platform.backend().word_ops(timeline.raw, &wait) }?;
                let (flag, platform, raw) = (flag.clone(), timeline.platform.clone(), timeline.raw);
                let run = move |before: &Event| {
                    let outcome = before.outcome().map_err(|error| error.during("Stream::callback"));
                    platform.inspect(|inspector| inspector.callback(Some(raw)));
                    if catch_unwind(AssertUnwindSafe(|| body(outcome))).is_err() {
                        flag.has_panicked.store(true, Ordering::Release);
                    }
                    platform.inspect(|inspector| inspector.callback(None));
                    flag.passed.store(0, number);
                };
                // Still under the stream's lock, so that callbacks are watched in their order.
                Ok(timeline
                    .platform
                    .notifiers()
                    .callbacks
                    .watch(event, None, run)
                    .map_err(|error| (error, number)))
            })?;
            number.map(drop).map_err(|(error, number)| {
                flag.passed.store(0, number);
                error
            })
        })
    }

    fn flag(&self) -> Result<Arc<CallbackFlag>> {
        if let Some(flag) = self.callback_flag_slot().lock().clone().filter(|flag| flag.check().is_ok()) {
            return Ok(flag);
        }
        let flag =
            Arc::new(CallbackFlag { passed: HostWords::new(self.device(), 1)?, has_panicked: false.into() });
        let _replaced = self.callback_flag_slot().lock().replace(flag.clone());
        Ok(flag)
    }
}
