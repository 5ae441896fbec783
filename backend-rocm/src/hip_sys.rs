//! Handles as `hip-runtime-sys` types them, for libraries that are built on it.
//!
//! A converted handle is borrowed: it is valid as long as the object that it came from.

pub use hip_runtime_sys;
use hip_runtime_sys::{self as sys, hipDeviceptr_t, hipEvent_t, hipFunction_t, hipModule_t, hipStream_t};
use symgpu_hal::raw::{Address, RawEvent, RawKernel, RawModule, RawStream};

use crate::api::{Destructor, IpcHandle};

mod sealed {
    pub trait Sealed {}
}

/// A handle of this backend that has a counterpart in `hip-runtime-sys`.
pub trait ToHip: sealed::Sealed {
    /// The counterpart.
    type Hip;

    /// The same handle, as that type.
    fn to_hip(self) -> Self::Hip;
}

macro_rules! conversions {
    ($($ours:ty => $theirs:ty),*) => {$(
        impl sealed::Sealed for $ours {}

        impl ToHip for $ours {
            type Hip = $theirs;

            fn to_hip(self) -> $theirs {
                self.id as _
            }
        }
    )*};
}

conversions!(RawStream => hipStream_t, RawEvent => hipEvent_t, RawModule => hipModule_t, RawKernel => hipFunction_t);

impl sealed::Sealed for Address {}

impl ToHip for Address {
    type Hip = hipDeviceptr_t;

    fn to_hip(self) -> hipDeviceptr_t {
        self as _
    }
}

/// What a C caller must get right about a parameter: its size, and for a pointer its target's size.
pub(crate) trait Parameter: Sized {
    const TARGET: usize = 0;
    const SHAPE: usize = Self::TARGET << 8 | size_of::<Self>();
}

// `void`, `char` and opaque structures all count as one byte.
impl<T> Parameter for *mut T {
    const TARGET: usize = if size_of::<T>() == 0 { 1 } else { size_of::<T>() };
}

impl<T> Parameter for *const T {
    const TARGET: usize = <*mut T>::TARGET;
}

macro_rules! by_value {
    ($($ty:ty),*) => {$(impl Parameter for $ty {})*};
}

by_value!(u8, u16, u32, i32, u64, usize, Destructor, IpcHandle, sys::hipHostFn_t, sys::hipIpcMemHandle_t);
by_value!(sys::hipDeviceAttribute_t, sys::hipFunction_attribute, sys::hipMemcpyKind);
by_value!(sys::hipStreamCaptureMode);

/// Fails to compile unless `hip-runtime-sys` declares the function with parameters of the same shapes.
macro_rules! check_signature {
    ($name:ident($($ty:ty),*)) => {
        crate::hip_sys::check_signature!(@name $name [A B C D E F G H I J K] [] $($ty,)*);
    };
    // Gives each parameter a letter that stands for their type.
    (@name $name:ident [$letter:ident $($free:ident)*] [$($done:tt)*] $ty:ty, $($rest:ty,)*) => {
        crate::hip_sys::check_signature!(@name $name [$($free)*] [$($done)* ($letter $ty)] $($rest,)*);
    };
    (@name $name:ident [$($free:ident)*] [$(($theirs:ident $ours:ty))*]) => {
        const _: () = {
            const fn agrees<$($theirs: crate::hip_sys::Parameter),*>(
                _: unsafe extern "C" fn($($theirs),*) -> hip_runtime_sys::hipError_t,
            ) -> bool {
                true $(&& $theirs::SHAPE == <$ours as crate::hip_sys::Parameter>::SHAPE)*
            }
            assert!(agrees(hip_runtime_sys::$name), concat!(stringify!($name), " is declared differently"));
        };
    };
}
pub(crate) use check_signature;
