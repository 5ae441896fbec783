//! Making a device current for the length of a call.

use std::marker::PhantomData;
use std::sync::OnceLock;

use parking_lot::Mutex;
use symgpu_driver::written;
use symgpu_hal::raw::Ordinal;
use symgpu_hal::{Error, Result};

use crate::Rocm;
use crate::api::{Api, CAPTURE_RELAXED};
use crate::own_kernels::OwnKernels;

/// What is set up for a device on first use.
#[derive(Default)]
pub(crate) struct DeviceState {
    pub(crate) own_kernels: OnceLock<OwnKernels>,
    pub(crate) loading_own_kernels: Mutex<()>,
}

/// Puts the thread's device and capture mode back when dropped.
#[must_use]
pub(crate) struct Current<'a> {
    api: &'a Api,
    device: Option<i32>,
    capture_mode: Option<u32>,
    _on_this_thread: PhantomData<*const ()>,
}

impl Drop for Current<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: both values are what this thread had before.
        unsafe {
            if let Some(mut mode) = self.capture_mode {
                (self.api.hipThreadExchangeStreamCaptureMode)(&mut mode);
            }
            if let Some(device) = self.device {
                (self.api.hipSetDevice)(device);
            }
        }
    }
}

impl Rocm {
    #[inline]
    pub(crate) fn device_state(&self, device: Ordinal) -> Result<&DeviceState> {
        self.devices.get(device).ok_or_else(|| {
            Error::invalid(format!("there is no device {device}: HIP sees {}", self.devices.len()))
        })
    }

    /// The runtime's name for a device.
    #[inline]
    pub(crate) fn handle(&self, device: Ordinal) -> Result<i32> {
        self.device_state(device).map(|_| device as i32)
    }

    /// Makes the device current, for a call that queues work.
    #[inline]
    pub(crate) fn enter(&self, device: Ordinal) -> Result<Current<'_>> {
        let wanted = self.handle(device)?;
        // SAFETY: the device exists.
        let device = unsafe {
            let previous = written(|previous| self.api.hipGetDevice(previous))?;
            if previous == wanted { None } else { Some(self.api.hipSetDevice(wanted).map(|()| previous)?) }
        };
        Ok(Current { api: &self.api, device, capture_mode: None, _on_this_thread: PhantomData })
    }

    /// As [`enter`](Self::enter), for a call that queues nothing. Another library's capture in the global mode
    /// would refuse such a call, on any thread, and be ruined by it.
    pub(crate) fn enter_relaxed(&self, device: Ordinal) -> Result<Current<'_>> {
        let mut current = self.enter(device)?;
        let mut mode = CAPTURE_RELAXED;
        // SAFETY: the mode is a valid one.
        unsafe { self.api.hipThreadExchangeStreamCaptureMode(&mut mode)? };
        current.capture_mode = Some(mode);
        Ok(current)
    }
}
