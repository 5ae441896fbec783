//! Averages gradients over the ranks of a team. The logic names no vendor, so its tests need no GPU.

use symgpu::{AsViewMut, Communicator, Error, Reduce, Result, Stream, Team};

/// Averages in buckets, so that the first can be used while the last is still on its way.
pub struct GradientSync {
    comm: Communicator,
    bucket: usize,
}

impl GradientSync {
    /// Every rank calls this with the same number of elements for a bucket.
    pub fn new(team: &Team, bucket: usize) -> Result<Self> {
        team.agree(if bucket == 0 {
            Err(Error::invalid("a bucket needs at least one element"))
        } else {
            Ok(())
        })?;
        Ok(Self { comm: Communicator::new(team)?, bucket })
    }

    /// Queues replacing each element by its mean over the ranks.
    pub fn average(&self, stream: &Stream, gradients: &mut impl AsViewMut<f32>) -> Result<()> {
        let mut buckets = gradients.view_mut().chunks(self.bucket);
        buckets.try_for_each(|mut bucket| self.comm.all_reduce_in_place(stream, &mut bucket, Reduce::Mean))
    }

    /// [`average`](Self::average) on a cudarc slice. `stream` may be cudarc's own, from `Device::adopt_stream`.
    #[cfg(feature = "cuda")]
    pub fn average_slice(
        &self,
        stream: &Stream,
        gradients: &mut cudarc::driver::CudaSlice<f32>,
    ) -> Result<()> {
        use symgpu::prelude::*;
        stream.with_slice_mut(gradients, |mut view| self.average(stream, &mut view))
    }
}

#[cfg(test)]
mod tests {
    use symgpu::{ErrorKind, Mock};

    use super::*;

    #[test]
    fn every_bucket_is_averaged_the_short_last_one_too() -> Result<()> {
        Mock::new().ranks(4).explore(5, |team| {
            let (sync, stream) = (GradientSync::new(&team, 40)?, team.device().stream()?);
            let counting = |start: f32| Vec::from_iter((0..100).map(|index| start + index as f32));
            let mut gradients = stream.upload(&counting(team.rank() as f32))?;
            sync.average(&stream, &mut gradients)?;
            assert_eq!(stream.download(&gradients)?, counting(1.5));
            Ok(())
        })
    }

    #[test]
    fn one_rank_s_empty_bucket_is_refused_on_all() -> Result<()> {
        Mock::new().ranks(2).explore(1, |team| {
            let refusal = GradientSync::new(&team, team.rank()).err().map(|error| error.kind());
            assert_eq!(refusal, Some(ErrorKind::InvalidArgument));
            Ok(())
        })
    }
}
