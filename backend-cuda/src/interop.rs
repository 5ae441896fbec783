//! Using cudarc's streams and slices with symgpu's, with no `unsafe`.
//!
//! All of it needs cudarc's primary context, which is what `CudaContext::new` gives.

use std::fmt;
use std::sync::{Arc, OnceLock};

pub use cudarc;
use cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DriverError,
};
use symgpu_driver::{ScopeGuard, undo};
use symgpu_hal::raw::{Address, Graphs, Memory, Ordinal, RawStream};
use symgpu_hal::{AsView, AsViewMut, Buffer, Device, Error, ErrorKind, Pod, Result, Stream, View, ViewMut};

use crate::Cuda;

mod sealed {
    pub trait Sealed {}
    impl Sealed for symgpu_hal::Device {}
    impl Sealed for symgpu_hal::Stream {}
}

/// cudarc's streams as symgpu's.
pub trait CudarcDevice: sealed::Sealed {
    /// A stream that is cudarc's own, which it keeps alive. cudarc may go on using and capturing it.
    ///
    /// The per-thread stream is refused. Use a stream of symgpu's with [`CudarcStream`] there.
    fn adopt_stream(&self, stream: &Arc<CudaStream>) -> Result<Stream>;
}

/// cudarc's slices on a symgpu stream, and symgpu's memory on a cudarc stream.
///
/// Each call orders the two streams with events, before and after. The host does not wait.
pub trait CudarcStream: sealed::Sealed {
    /// Takes a slice over, with no copy. This stream's later work sees what cudarc has queued on it.
    fn adopt_slice<T: Pod>(&self, slice: CudaSlice<T>) -> Result<Buffer<T>, Refused<T>>;

    /// Lets `body` queue work that reads a slice. That work cannot be captured.
    fn with_slice<T: Pod, R>(
        &self,
        slice: &impl DevicePtr<T>,
        body: impl FnOnce(View<'_, T>) -> Result<R>,
    ) -> Result<R>;

    /// Lets `body` queue work that writes a slice. That work cannot be captured.
    fn with_slice_mut<T: Pod, R>(
        &self,
        slice: &mut impl DevicePtrMut<T>,
        body: impl FnOnce(ViewMut<'_, T>) -> Result<R>,
    ) -> Result<R>;

    /// Lets `body` queue work on the cudarc stream `to` that reads our memory.
    fn lend<T: Pod, R>(
        &self,
        memory: &impl AsView<T>,
        to: &Arc<CudaStream>,
        body: impl FnOnce(CudaView<'_, T>) -> R,
    ) -> Result<R>;

    /// Lets `body` queue work on the cudarc stream `to` that writes our memory.
    fn lend_mut<T: Pod, R>(
        &self,
        memory: &mut impl AsViewMut<T>,
        to: &Arc<CudaStream>,
        body: impl FnOnce(CudaViewMut<'_, T>) -> R,
    ) -> Result<R>;
}

/// A slice that was not taken over.
// No `From` for `Error`: one that only a feature adds would break type inference in other crates.
#[non_exhaustive]
pub struct Refused<T> {
    /// Why.
    pub error: Error,
    /// The slice, as it was.
    pub slice: Box<CudaSlice<T>>,
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for Refused<T> {}

/// Memory that cudarc has let go of. Its own drop would queue a free on a stream that may be capturing by then.
struct Adopted {
    cuda: Arc<Cuda>,
    device: Ordinal,
    address: OnceLock<Address>,
}

impl Drop for Adopted {
    fn drop(&mut self) {
        if let Some(&address) = self.address.get().filter(|&&address| address != 0) {
            // SAFETY: the buffer and its work are gone. The driver frees stream-ordered memory this way too.
            let _ = unsafe { self.cuda.free(self.device, address) };
        }
    }
}

/// Refuses a cudarc context that is not the one which `device` works in.
fn require_shared(device: &Device, context: &CudaContext) -> Result<Arc<Cuda>> {
    let backend = device.platform().name();
    if backend != "cuda" {
        return Err(Error::invalid(format!("cudarc's objects cannot be used on the {backend} backend")));
    }
    let (cuda, own, other) = (Cuda::load()?, device.ordinal(), context.ordinal());
    if cuda.context(own)? != context.cu_ctx() {
        return Err(Error::invalid(format!(
            "cudarc's object, on device {other}, is not in the primary context of device {own}; make it with \
             CudaContext::new({own})"
        )));
    }
    context.check_err().map_err(earlier_failure)?;
    Ok(cuda)
}

fn earlier_failure(error: DriverError) -> Error {
    Error::new(ErrorKind::Driver, "an earlier call of cudarc failed").with_vendor_code(error.0 as i32)
}

fn native(stream: &CudaStream) -> u64 {
    stream.cu_stream() as u64
}

impl CudarcDevice for Device {
    #[track_caller]
    fn adopt_stream(&self, stream: &Arc<CudaStream>) -> Result<Stream> {
        self.platform().call("Device::adopt_stream", || {
            require_shared(self, stream.context())?;
            // SAFETY: the owner keeps the stream, which is in this device's context.
            unsafe { self.borrow_stream(native(stream), stream.clone()) }
        })
    }
}

impl CudarcStream for Stream {
    #[track_caller]
    fn adopt_slice<T: Pod>(&self, mut slice: CudaSlice<T>) -> Result<Buffer<T>, Refused<T>> {
        let adopted = self.platform().call("Stream::adopt_slice", || {
            let (home, len, device) = (slice.stream().clone(), slice.len(), self.device());
            let cuda = require_shared(device, home.context())?;
            // A capture's own allocations belong to its graph, and cannot be freed as ours are.
            if either_captures(&cuda, self, &home)? {
                let cause = "a slice cannot be taken over during a capture; do it before";
                return Err(Error::new(ErrorKind::InvalidState, cause));
            }
            let address = slice.device_ptr_mut(&home).0;
            let owner = Arc::new(Adopted { cuda, device: device.ordinal(), address: OnceLock::new() });
            // SAFETY: `home` is live. The slice is leaked below, or else the buffer is dropped unused.
            let buffer = unsafe {
                self.follow_native(native(&home))?;
                device.borrow_memory(address, len, owner.clone())?
            };
            // Keeps the memory for the work that cudarc has queued on it.
            self.with_native(&[&buffer], |_| ())?;
            Ok((buffer, owner))
        });
        match adopted {
            Ok((buffer, owner)) => {
                owner.address.get_or_init(|| slice.leak());
                Ok(buffer)
            }
            Err(error) => Err(Refused { error, slice: Box::new(slice) }),
        }
    }

    #[track_caller]
    fn with_slice<T: Pod, R>(
        &self,
        slice: &impl DevicePtr<T>,
        body: impl FnOnce(View<'_, T>) -> Result<R>,
    ) -> Result<R> {
        let home = slice.stream();
        check_loan(self, home, "Stream::with_slice")?;
        let (address, _read) = slice.device_ptr(home);
        // SAFETY: the slice is borrowed, and cudarc frees it in the order of its stream.
        unsafe { self.with_foreign_memory(address, slice.len(), native(home), |view| body(view.into_view())) }
    }

    #[track_caller]
    fn with_slice_mut<T: Pod, R>(
        &self,
        slice: &mut impl DevicePtrMut<T>,
        body: impl FnOnce(ViewMut<'_, T>) -> Result<R>,
    ) -> Result<R> {
        let (home, len) = (slice.stream().clone(), slice.len());
        check_loan(self, &home, "Stream::with_slice_mut")?;
        let (address, _written) = slice.device_ptr_mut(&home);
        // SAFETY: the slice is borrowed, and cudarc frees it in the order of its stream.
        unsafe { self.with_foreign_memory(address, len, native(&home), body) }
    }

    #[track_caller]
    fn lend<T: Pod, R>(
        &self,
        memory: &impl AsView<T>,
        to: &Arc<CudaStream>,
        body: impl FnOnce(CudaView<'_, T>) -> R,
    ) -> Result<R> {
        lend_slice(self, memory.view(), to, |slice| body(slice.as_view()))
    }

    #[track_caller]
    fn lend_mut<T: Pod, R>(
        &self,
        memory: &mut impl AsViewMut<T>,
        to: &Arc<CudaStream>,
        body: impl FnOnce(CudaViewMut<'_, T>) -> R,
    ) -> Result<R> {
        lend_slice(self, memory.view_mut().into_view(), to, |slice| body(slice.as_view_mut()))
    }
}

fn either_captures(cuda: &Cuda, ours: &Stream, theirs: &CudaStream) -> Result<bool> {
    let theirs = RawStream { device: theirs.context().ordinal(), id: native(theirs) };
    // SAFETY: the borrow keeps the stream live.
    Ok(ours.is_capturing() || unsafe { cuda.is_capturing(theirs) }?)
}

/// Refuses before cudarc is asked for the address, as the wait that it then queues would ruin a capture.
#[track_caller]
fn check_loan(stream: &Stream, home: &CudaStream, operation: &'static str) -> Result<()> {
    stream.platform().call(operation, || {
        let cuda = require_shared(stream.device(), home.context())?;
        if either_captures(&cuda, stream, home)? {
            let cause = "a graph cannot keep a cudarc slice alive; use adopt_slice before the capture";
            return Err(Error::new(ErrorKind::InvalidState, cause));
        }
        Ok(())
    })
}

/// A slice over our memory, which cudarc must never free.
struct Loan<T>(Option<CudaSlice<T>>);

impl<T> Drop for Loan<T> {
    fn drop(&mut self) {
        // This also makes the slice's stream wait for cudarc's other streams that used it.
        self.0.take().map(CudaSlice::leak);
    }
}

#[track_caller]
fn lend_slice<T: Pod, R>(
    stream: &Stream,
    memory: View<'_, T>,
    to: &Arc<CudaStream>,
    body: impl FnOnce(&mut CudaSlice<T>) -> R,
) -> Result<R> {
    stream.platform().call("Stream::lend", || {
        require_shared(stream.device(), to.context())?;
        if memory.is_pinned() {
            return Err(Error::invalid("pinned memory cannot be lent as a device slice; copy it over first"));
        }
        // SAFETY: `to` is live and on this device. This stream follows it, also on a panic, before
        // `with_native` notes the use of the memory. The slice is never dropped.
        stream.with_native(&[&memory], |_| unsafe {
            stream.precede_native(native(to))?;
            let on_panic = undo(|| stream.follow_native(native(to)));
            let mut loan = Loan(None);
            let result = body(loan.0.insert(to.upgrade_device_ptr(memory.address(), memory.len())));
            drop(loan);
            ScopeGuard::into_inner(on_panic);
            stream.follow_native(native(to)).map(|()| result)
        })?
    })
}
