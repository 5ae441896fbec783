//! Holding a stream until the host lets it go.

use symgpu_hal::extend::{HostWords, Usage};
use symgpu_hal::raw::WordOp;
use symgpu_hal::{Result, Stream};

/// Keeps a stream's later work from starting until this is released or dropped.
///
/// Load kernels first: loading may wait for a held stream.
#[must_use = "dropping it lets the stream go"]
pub(crate) struct Hold(HostWords);

impl Hold {
    pub fn new(stream: &Stream) -> Result<Self> {
        let hold = Self(HostWords::new(stream.device(), 1)?);
        let mut usage = Usage::new();
        hold.0.add_to(usage.may_wait());
        // SAFETY: `usage` keeps the word, and the drop ends the wait.
        stream.submit("Hold::new", &usage, |backend, raw| unsafe {
            backend.word_ops(raw, &[WordOp::WaitEqual(hold.0.address(0), 1)])
        })?;
        drop(usage);
        Ok(hold)
    }

    pub fn release(self) {}
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.store(0, 1);
    }
}
