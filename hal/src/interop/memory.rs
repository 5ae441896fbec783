//! Device memory that another library allocated.

use std::any::Any;

use bytemuck::Pod;
use symgpu_base::error::{Error, ErrorKind, Result};

use crate::allocator::{Allocation, size_in_bytes};
use crate::device::Device;
use crate::interop::streams::finally;
use crate::lifetime::Place;
use crate::memory::buffer::Buffer;
use crate::platform::Platform;
use crate::raw::{Address, Ordinal, RawStream};
use crate::stream::queue::Stream;
use crate::view::{View, ViewMut};

/// No driver maps the first page, so a lower address is null or a number in the wrong place.
const FIRST_ADDRESS: Address = 4096;

/// An owner whose drop may free memory and so block, which the deferred-drop queue must not.
struct ForeignOwner {
    platform: Platform,
    device: Ordinal,
    address: Address,
    owner: Option<Box<dyn Any + Send + Sync>>,
}

impl Drop for ForeignOwner {
    fn drop(&mut self) {
        if let Some(owner) = self.owner.take() {
            self.platform.drop_owner(self.device, self.address, owner);
        }
    }
}

#[inline]
fn checked_size<T>(address: Address, len: usize) -> Result<usize> {
    let (bytes, align) = (size_in_bytes::<T>(len)?, align_of::<T>());
    let is_valid = address >= FIRST_ADDRESS
        && address.is_multiple_of(align as u64)
        && address.checked_add(bytes as u64).is_some();
    if bytes == 0 || is_valid { Ok(bytes) } else { Err(no_pointer(address, len, align)) }
}

#[cold]
fn no_pointer(address: Address, len: usize, align: usize) -> Error {
    Error::invalid(format!(
        "{address:#x} cannot be the address of {len} elements; pass a device pointer aligned to {align} bytes"
    ))
}

impl Device {
    /// A view of a raw pointer, with NCCL's contract: the caller's stream order keeps the memory.
    ///
    /// It allocates nothing and calls no driver, and works in any capture, also for memory that was allocated inside it.
    ///
    /// # Safety
    ///
    /// Those of the `len` elements at `address` that work uses are memory that this device reaches. They stay valid
    /// until that work is done, which includes every launch of a graph that captures it.
    #[track_caller]
    #[inline]
    pub unsafe fn raw_view<T: Pod>(&self, address: Address, len: usize) -> Result<ViewMut<'_, T>> {
        checked_size::<T>(address, len).map_err(|error| error.during("Device::raw_view"))?;
        Ok(ViewMut::new(View::at(self.unowned(), address, len)))
    }

    /// A buffer over another library's memory, which symgpu never frees.
    ///
    /// `owner` is dropped, on another thread, once the buffer and the work and graphs that use it are gone. If
    /// freeing the memory would wait for running kernels, as `cuMemFree` does, that is put off while queued work on the
    /// device waits for a peer.
    ///
    /// # Safety
    ///
    /// The `len` elements at `address` are memory of this device, and stay valid until `owner` is dropped.
    #[track_caller]
    pub unsafe fn borrow_memory<T: Pod>(
        &self,
        address: Address,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<Buffer<T>> {
        let (platform, device) = (self.platform(), self.ordinal());
        platform.call("Device::borrow_memory", || {
            let bytes = checked_size::<T>(address, len)?;
            let owner =
                ForeignOwner { platform: platform.clone(), device, address, owner: Some(Box::new(owner)) };
            // SAFETY: the caller's promise.
            let memory = unsafe { Allocation::owned(platform, address, bytes, Place::Device(device), owner) };
            Ok(Buffer::from_allocation(memory, len))
        })
    }
}

impl Stream {
    /// Lets `body` queue work on memory that belongs to the native stream `home`.
    ///
    /// This stream first waits for `home`. Afterwards `home` waits for all work that used the memory, on any
    /// stream. That work cannot be captured, as its graph could outlive the memory.
    ///
    /// # Safety
    ///
    /// On this thread, `home` is a live stream of this device. The `len` elements at `address` are memory of
    /// this device, and stay valid until the work that is queued on `home` when this returns is done.
    #[track_caller]
    pub unsafe fn with_foreign_memory<T: Pod, R>(
        &self,
        address: Address,
        len: usize,
        home: u64,
        body: impl FnOnce(ViewMut<'_, T>) -> Result<R>,
    ) -> Result<R> {
        const OPERATION: &str = "Stream::with_foreign_memory";
        let (platform, home) = (self.platform(), RawStream { device: self.device().ordinal(), id: home });
        let memory = platform.call(OPERATION, || {
            let bytes = checked_size::<T>(address, len)?;
            // SAFETY: the caller's promise. No work outlasts what `home` waits for below, and no graph has any.
            unsafe {
                if self.is_capturing() || platform.backend().is_capturing(home)? {
                    let cause =
                        "a graph cannot keep memory that is only lent; hand over its ownership instead";
                    return Err(Error::new(ErrorKind::InvalidState, cause));
                }
                self.follow_native(home.id)?;
                Ok(Allocation::scoped(platform, address, bytes, Place::Device(home.device)))
            }
        })?;
        let give_back = || platform.call(OPERATION, || memory.uses.snapshot().precede(home));
        finally(|| body(ViewMut::new(View::new(&memory, len))), give_back)
    }
}
