//! Holding a stream until the host lets it go.

use symgpu_hal::extend::HostWords;
use symgpu_hal::raw::WordOp;
use symgpu_hal::{Result, Stream};

use super::queue_word_ops;

/// Keeps a stream's later work from starting until this is released or dropped.
///
/// Load kernels first: loading may wait for a held stream.
#[must_use = "dropping it lets the stream go"]
pub(crate) struct Hold(HostWords);

impl Hold {
    #[track_caller]
    pub fn new(stream: &Stream) -> Result<Self> {
        let hold = Self(HostWords::new(stream.device(), 1)?);
        queue_word_ops(stream, &hold.0, &[WordOp::WaitEqual(hold.0.address(0), 1)])?;
        Ok(hold)
    }

    pub fn release(self) {}
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.store(0, 1);
    }
}
