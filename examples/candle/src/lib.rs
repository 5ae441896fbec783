//! A transformer's MLP for candle, split over the ranks of a team.
//!
//! Each rank holds some of the hidden units. Their outputs add up to the layer's, so one all-reduce joins them.

#[cfg(feature = "cuda")]
mod layer;
mod weights;

use symgpu::{Communicator, Reduce, Result, bf16};

#[cfg(feature = "cuda")]
pub use crate::layer::ParallelMlp;
pub use crate::weights::{Weights, noise, relative_error};

/// Queues the sum over all ranks on another library's stream, or in the graph that it is capturing there.
///
/// # Safety
///
/// On this thread, `stream` is a live stream of the rank's device. The `len` elements at `address` stay valid in that
/// stream's order.
pub unsafe fn sum_in_place(comm: &Communicator, stream: u64, address: u64, len: usize) -> Result<()> {
    let device = comm.team().device();
    // SAFETY: the caller's promise.
    unsafe {
        let mut partial = device.raw_view::<bf16>(address, len)?;
        device
            .with_native_stream(stream, |stream| comm.all_reduce_in_place(stream, &mut partial, Reduce::Sum))
    }
}

#[cfg(test)]
mod tests {
    use symgpu::prelude::*;
    use symgpu::{ErrorKind, Mock};

    use super::*;

    #[test]
    fn the_shards_add_up_to_the_layer_also_when_they_are_uneven() -> Result<()> {
        for ranks in [1, 3, 4] {
            Mock::new().ranks(ranks).explore(2, move |team| {
                let (comm, stream) = (Communicator::new(&team)?, team.device().stream()?);
                let (weights, input) = (Weights::random(8, 10), noise(3 * 8, 1.0, 7));
                let partial = weights.shard(team.rank(), team.size())?.forward(&input);
                let output = stream.upload(&Vec::from_iter(partial.into_iter().map(bf16::from_f32)))?;
                // SAFETY: the download waits for the sum, so the stream and the buffer outlive it.
                unsafe { sum_in_place(&comm, stream.native()?, output.view().address(), output.len()) }?;
                let error = relative_error(&stream.download(&output)?, &weights.forward(&input));
                assert!(error < 0.01, "{ranks} ranks are off by {error}");
                Ok(())
            })?;
        }
        Ok(())
    }

    #[test]
    fn every_rank_refuses_more_ranks_than_hidden_units() {
        for rank in 0..4 {
            let refusal = Weights::random(8, 3).shard(rank, 4).err().map(|error| error.kind());
            assert_eq!(refusal, Some(ErrorKind::InvalidArgument));
        }
    }
}
