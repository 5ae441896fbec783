//! What a program does before it calls NCCL: it makes a device current, and allocates with `cudaMalloc` or
//! `hipMalloc`. A peer may be unable to share memory from symgpu's own allocator between processes.

use symgpu::raw::Address;
use symgpu::{Backend, Device, Error, ErrorKind, Result};
use symgpu_driver::Library;

pub(super) struct Runtime {
    allocate: unsafe extern "C" fn(*mut Address, usize) -> i32,
    free: unsafe extern "C" fn(Address) -> i32,
}

fn check(call: &str, status: i32) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::new(ErrorKind::System, format!("{call} returned status {status}"))),
    }
}

impl Runtime {
    /// Makes `device` current on this thread, for `peer` to find.
    pub fn enter(device: &Device, peer: &Library) -> Result<Self> {
        type Get<T> = unsafe extern "C" fn(*mut T, i32) -> i32;
        type Set<T> = unsafe extern "C" fn(T) -> i32;
        let ordinal = device.ordinal() as i32;
        // SAFETY: the types are those of `cuda.h` and `hip_runtime_api.h`, and the backend has started the driver.
        unsafe {
            if device.platform().name() == Backend::Rocm.name() {
                // RCCL links the HIP runtime, so its handle leads there.
                check("hipSetDevice", peer.function::<Set<i32>>("hipSetDevice")?(ordinal))?;
                return Ok(Self { allocate: peer.function("hipMalloc")?, free: peer.function("hipFree")? });
            }
            let cuda = Library::find("the NVIDIA driver", "SYMGPU_CUDA_LIBRARY", &["libcuda.so.1"])?;
            let (mut handle, mut context) = (0, 0);
            check("cuDeviceGet", cuda.function::<Get<i32>>("cuDeviceGet")?(&mut handle, ordinal))?;
            let retain = cuda.function::<Get<usize>>("cuDevicePrimaryCtxRetain")?;
            check("cuDevicePrimaryCtxRetain", retain(&mut context, handle))?;
            check("cuCtxSetCurrent", cuda.function::<Set<usize>>("cuCtxSetCurrent")?(context))?;
            Ok(Self { allocate: cuda.function("cuMemAlloc_v2")?, free: cuda.function("cuMemFree_v2")? })
        }
    }

    pub fn allocate(&self, bytes: usize) -> Result<Address> {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        check(&format!("allocating {bytes} bytes"), unsafe { (self.allocate)(&mut address, bytes) })?;
        Ok(address)
    }

    /// # Safety
    ///
    /// The address came from [`allocate`](Self::allocate), and nothing uses it any more.
    pub unsafe fn free(&self, address: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        check("freeing a buffer", unsafe { (self.free)(address) })
    }
}
