//! Making a device's primary context current for the length of a call.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use cudarc::driver::sys::{CUcontext, CUctx_st, CUdevice, CUstreamCaptureMode};
use parking_lot::Mutex;
use symgpu_driver::written;
use symgpu_hal::raw::Ordinal;
use symgpu_hal::{Error, Result};

use crate::Cuda;
use crate::api::Api;
use crate::device_memory::DeviceMemory;
use crate::driver_pools::PoolUsage;

pub(crate) const RELAXED_CAPTURE: u32 = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;

/// A device. Its context costs memory, so it is retained on first use, and then for good.
pub(crate) struct DeviceState {
    handle: CUdevice,
    context: AtomicPtr<CUctx_st>,
    retaining: Mutex<()>,
    pub(crate) pool_usage: PoolUsage,
    pub(crate) memory: DeviceMemory,
}

impl DeviceState {
    pub(crate) fn new(handle: CUdevice) -> Self {
        Self {
            handle,
            context: AtomicPtr::default(),
            retaining: Mutex::new(()),
            pool_usage: PoolUsage::default(),
            memory: DeviceMemory::default(),
        }
    }

    #[cold]
    fn retain(&self, api: &Api) -> Result<CUcontext> {
        let _alone = self.retaining.lock();
        let mut context = self.context.load(Ordering::Acquire);
        if context.is_null() {
            // SAFETY: the handle came from the driver.
            context = written(|context| unsafe { api.cuDevicePrimaryCtxRetain(context, self.handle) })?;
            self.context.store(context, Ordering::Release);
        }
        Ok(context)
    }
}

/// Puts the thread's context and capture mode back when dropped.
#[must_use]
pub(crate) struct Current<'a> {
    api: &'a Api,
    context: Option<CUcontext>,
    capture_mode: Option<u32>,
    _on_this_thread: PhantomData<*const ()>,
}

impl Drop for Current<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: both values are what this thread had before.
        unsafe {
            if let Some(mut mode) = self.capture_mode {
                (self.api.cuThreadExchangeStreamCaptureMode)(&mut mode);
            }
            if let Some(context) = self.context {
                (self.api.cuCtxSetCurrent)(context);
            }
        }
    }
}

impl Cuda {
    #[inline]
    pub(crate) fn state(&self, device: Ordinal) -> Result<&DeviceState> {
        self.devices.get(device).ok_or_else(|| {
            Error::invalid(format!("there is no device {device}: CUDA sees {}", self.devices.len()))
        })
    }

    /// The driver's name for a device.
    pub(crate) fn handle(&self, device: Ordinal) -> Result<CUdevice> {
        Ok(self.state(device)?.handle)
    }

    /// The device's primary context.
    #[inline]
    pub(crate) fn context(&self, device: Ordinal) -> Result<CUcontext> {
        let state = self.state(device)?;
        let context = state.context.load(Ordering::Acquire);
        if context.is_null() { state.retain(&self.api) } else { Ok(context) }
    }

    /// Makes the device's context current, for a call that queues work.
    #[inline]
    pub(crate) fn enter(&self, device: Ordinal) -> Result<Current<'_>> {
        let wanted = self.context(device)?;
        let mut previous = ptr::null_mut();
        // SAFETY: the context is retained for good.
        let context = unsafe {
            self.api.cuCtxGetCurrent(&mut previous)?;
            if previous == wanted { None } else { Some(self.api.cuCtxSetCurrent(wanted).map(|()| previous)?) }
        };
        Ok(Current { api: &self.api, context, capture_mode: None, _on_this_thread: PhantomData })
    }

    /// As [`enter`](Self::enter), for a call that queues nothing. Another library's capture in the global mode
    /// would refuse such a call, on any thread, and be ruined by it.
    #[inline]
    pub(crate) fn enter_relaxed(&self, device: Ordinal) -> Result<Current<'_>> {
        let mut current = self.enter(device)?;
        let mut mode = RELAXED_CAPTURE;
        // SAFETY: the mode is a valid one.
        unsafe { self.api.cuThreadExchangeStreamCaptureMode(&mut mode)? };
        current.capture_mode = Some(mode);
        Ok(current)
    }
}
