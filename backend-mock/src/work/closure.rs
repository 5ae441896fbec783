//! Host code that runs as one piece of stream work.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::Arc;

use bytemuck::Pod;
use symgpu_hal::raw::Address;
use symgpu_hal::{Error, ErrorKind, Result};

use super::{Context, Outcome, Step, Work, WriteWord};
use crate::findings::{Finding, KernelFault};
use crate::machine::Caller;
use crate::race::Mode;
use crate::trace::OperationKind;

type Body = dyn Fn(DeviceMemory<'_>) -> Result<()> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Closure {
    name: Arc<str>,
    body: Arc<Body>,
}

/// The memory that a device can reach, with every access checked.
pub(crate) struct DeviceMemory<'a> {
    context: Context<'a>,
    name: &'a str,
    refusal: &'a mut Option<Box<Finding>>,
}

impl DeviceMemory<'_> {
    fn refused(&mut self, finding: Box<Finding>) -> Error {
        Error::new(ErrorKind::DeviceLost, self.refusal.get_or_insert(finding).to_string())
    }

    fn access(&mut self, address: Address, len: usize, mode: Mode) -> Result<*mut u8> {
        let accessor = self.context.accessor(Some(self.context.executor.device));
        match self.context.world.memory.locate(address, len, accessor) {
            Ok((place, pages)) => {
                let host = pages.touch(place.offset, len);
                self.context.observe(self.name, mode, place, len);
                Ok(host)
            }
            Err(violation) => Err(self.refused(self.context.refuse(*violation, self.name, None))),
        }
    }

    pub fn read<T: Pod>(&mut self, address: Address, count: usize) -> Result<Vec<T>> {
        let len = count.saturating_mul(size_of::<T>());
        if len == 0 {
            return Ok(bytemuck::zeroed_vec(count));
        }
        let host = self.access(address, len, Mode::READ)?;
        let mut values: Vec<T> = bytemuck::zeroed_vec(count);
        // SAFETY: both ranges have `len` bytes, and any bytes are a valid `T`.
        unsafe { ptr::copy_nonoverlapping(host, values.as_mut_ptr().cast(), len) };
        Ok(values)
    }

    pub fn write<T: Pod>(&mut self, address: Address, values: &[T]) -> Result<()> {
        let len = size_of_val(values);
        if len > 0 {
            let host = self.access(address, len, Mode::WRITE)?;
            // SAFETY: both ranges have `len` bytes.
            unsafe { ptr::copy(values.as_ptr().cast(), host, len) };
        }
        Ok(())
    }

    pub fn signal(&mut self, address: Address, value: u64) -> Result<()> {
        WriteWord { address, value }
            .write(&mut self.context, self.name)
            .map_err(|finding| self.refused(finding))
    }
}

impl Closure {
    /// `body` runs under the machine's lock, once for each replay if it is captured.
    pub fn new(name: &str, body: impl Fn(DeviceMemory<'_>) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { name: name.into(), body: Arc::new(body) }
    }
}

/// The text of a panic.
pub(crate) fn panic_text(payload: &(dyn Any + Send)) -> String {
    let text =
        payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
    format!("a panic: {}", text.unwrap_or("(no text)"))
}

impl Work for Closure {
    fn summary(&self) -> Option<(OperationKind, &str, usize)> {
        Some((OperationKind::Kernel, &self.name, 0))
    }

    fn step(&mut self, context: &mut Context<'_>) -> Outcome {
        let mut refusal = None;
        let Context { executor, origin, logged, .. } = *context;
        let inner = Context { world: context.world, executor, origin, logged };
        let memory = DeviceMemory { context: inner, name: &self.name, refusal: &mut refusal };
        let caller = Caller { standing_in: true, ..Caller::NOBODY }.assume();
        let result = catch_unwind(AssertUnwindSafe(|| (self.body)(memory)));
        caller.assume();
        context.world.writes += 1;
        let message = match (refusal, result) {
            (Some(finding), _) => return Err(finding),
            (None, Ok(Ok(()))) => return Ok(Step::Done),
            (None, Ok(Err(error))) => error.to_string(),
            (None, Err(payload)) => panic_text(&*payload),
        };
        Err(Box::new(Finding::KernelFault(KernelFault {
            message,
            culprit: context.culprit(&self.name, None),
        })))
    }
}
