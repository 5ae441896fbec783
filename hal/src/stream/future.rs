//! Awaiting events and streams on any executor.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use symgpu_base::error::{Error, Result};

use crate::raw::Wait;
use crate::stream::event::Event;
use crate::stream::notifier::Ticket;
use crate::stream::queue::Stream;

/// What `event.await` and `(&stream).await` wait with. It ends as [`Event::synchronize`] does.
///
/// One thread watches for all of a platform's futures. Dropping or forgetting one changes no queued work.
#[derive(Debug)]
#[must_use = "a future does nothing until it is awaited"]
pub struct Reached {
    event: Result<Event>,
    started: Duration,
    ticket: Option<Ticket>,
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = Reached;

    fn into_future(self) -> Reached {
        Reached { started: self.platform().now(), event: Ok(self), ticket: None }
    }
}

impl IntoFuture for &Event {
    type Output = Result<()>;
    type IntoFuture = Reached;

    fn into_future(self) -> Reached {
        self.clone().into_future()
    }
}

impl IntoFuture for &Stream {
    type Output = Result<()>;
    type IntoFuture = Reached;

    /// Waits for the work that is queued now.
    #[track_caller]
    fn into_future(self) -> Reached {
        let event =
            self.platform().call("Stream::await", || self.refuse_capture().and_then(|()| self.record()));
        Reached { event, started: self.platform().now(), ticket: None }
    }
}

impl Reached {
    fn stop_watching(&mut self) {
        if let (Ok(event), Some(ticket)) = (&self.event, self.ticket.take()) {
            event.platform().notifiers().wakers.cancel(ticket);
        }
    }
}

impl Future for Reached {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.stop_watching();
        let Self { event, started, ticket } = &mut *self;
        let event = event.as_ref().map_err(Error::clone)?;
        let (platform, timeout) = (event.platform(), event.timeout());
        let is_reached = platform.call("Event::await", || {
            if event.poll()? {
                return Ok(true);
            }
            let (now, deadline) = (platform.now(), started.saturating_add(timeout));
            if now >= deadline {
                return Err(Error::timed_out("the work on a stream", timeout));
            }
            let waker = context.waker().clone();
            if platform.host().takes_turns() {
                // A turn for the other threads, then one for the executor's other tasks. Turns grow, so that
                // simulated time reaches the deadline in a few hundred.
                let turn = ((now - *started) / 16).max(Duration::from_micros(100));
                let wait = Wait::idle(&"an awaited event", turn).until(deadline.min(now + turn));
                platform.host().wait(wait, &mut || event.is_over());
                waker.wake();
            } else {
                *ticket =
                    Some(platform.notifiers().wakers.watch(event, Some(deadline), move |_| waker.wake())?);
            }
            Ok(false)
        })?;
        if is_reached { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}

impl Drop for Reached {
    fn drop(&mut self) {
        self.stop_watching();
    }
}
