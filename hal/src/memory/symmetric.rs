//! Ranges of which other ranks have copies, in the form that kernels take. Teams allocate them.

use bytemuck::{Pod, Zeroable};
use symgpu_base::error::{Error, Result};

use crate::raw::Address;
use crate::submit::{Argument, Arguments};
use crate::view::View;

/// `symgpu::Symmetric<T>` of the device header: a place in a symmetric heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct SymmetricHandle {
    /// This rank's copy.
    pub local: Address,
    /// Two words for each rank. First the offsets from this rank's copy to each rank's, and then those to
    /// where each rank maps this one's.
    pub peer_offsets: Address,
}

/// A range of a symmetric buffer as a kernel's `symgpu::Symmetric<T>`, which finds every rank's copy.
#[derive(Clone, Copy)]
pub struct Symmetric<'a, T> {
    pub(crate) view: View<'a, T>,
    pub(crate) handle: SymmetricHandle,
}

impl<'a, T: Pod> View<'a, T> {
    /// The range as a kernel's `symgpu::Symmetric<T>`. It must be part of a `SymmetricBuffer`.
    pub fn symmetric(self) -> Result<Symmetric<'a, T>> {
        let peer_offsets =
            self.allocation().peers().ok_or_else(|| not_symmetric().during("symmetric"))?.offsets;
        Ok(Symmetric { view: self, handle: SymmetricHandle { local: self.address(), peer_offsets } })
    }
}

impl<T: Pod> Argument for Symmetric<'_, T> {
    #[inline]
    fn append_to<'a>(&'a self, arguments: &mut Arguments<'a>) -> Result<()> {
        arguments.symmetric(self.handle, self.view);
        Ok(())
    }
}

impl<T: Pod> std::fmt::Debug for Symmetric<'_, T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Symmetric").field(&self.view).finish()
    }
}

/// The error for a range that must be symmetric and is not.
pub fn not_symmetric() -> Error {
    Error::invalid("the buffer is not symmetric; allocate it with Team::alloc")
}
