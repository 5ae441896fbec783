//! An all-gather that the program already has.

use async_trait::async_trait;
use symgpu_hal::Result;

/// An all-gather of bytes between the ranks of a team to be, such as MPI's. It is used only while joining.
///
/// Implement it with [`async_trait`](macro@symgpu_hal::async_trait), or wrap a closure with [`bootstrap_fn`].
///
/// ```
/// # use symgpu_hal::{Result, async_trait};
/// # use symgpu_team::{Bootstrap, TeamOptions};
/// # let platform = symgpu_mock::Mock::new().devices(2).platform()?;
/// struct Alone;
///
/// #[async_trait]
/// impl Bootstrap for Alone {
///     fn rank(&self) -> usize { 0 }
///     fn size(&self) -> usize { 1 }
///     async fn all_gather(&mut self, bytes: &[u8]) -> Result<Vec<u8>> { Ok(bytes.to_vec()) }
/// }
///
/// assert_eq!(TeamOptions::new().join_through(&platform, &mut Alone)?.size(), 1);
/// # Ok::<(), symgpu_hal::Error>(())
/// ```
#[async_trait]
pub trait Bootstrap: Send {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// How many ranks take part.
    fn size(&self) -> usize;

    /// Returns every rank's `bytes`, joined in rank order. All ranks pass equally many, at most 8 KiB.
    async fn all_gather(&mut self, bytes: &[u8]) -> Result<Vec<u8>>;
}

/// A [`Bootstrap`] around an async closure.
pub fn bootstrap_fn<F: Future<Output = Result<Vec<u8>>> + Send>(
    rank: usize,
    size: usize,
    all_gather: impl FnMut(Vec<u8>) -> F + Send,
) -> impl Bootstrap {
    Closure { rank, size, all_gather }
}

struct Closure<C> {
    rank: usize,
    size: usize,
    all_gather: C,
}

#[async_trait]
impl<C: FnMut(Vec<u8>) -> F + Send, F: Future<Output = Result<Vec<u8>>> + Send> Bootstrap for Closure<C> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    async fn all_gather(&mut self, bytes: &[u8]) -> Result<Vec<u8>> {
        (self.all_gather)(bytes.to_vec()).await
    }
}
