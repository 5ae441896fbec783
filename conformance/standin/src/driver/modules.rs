//! Modules and launches.

use std::ffi::{CStr, c_char};

use symgpu_hal::ErrorKind;
use symgpu_hal::raw::{KernelInfo, Launch, Modules, RawArguments, RawKernel, RawModule};

use super::status::*;
use super::{Call, Handle, MOCK, OBJECTS, Vendor};
use crate::compiler::BINARY_MAGIC;

/// What a block of CUDA gets before its kernel asks for more.
const DEFAULT_SHARED_MEMORY: usize = 48 << 10;

#[derive(Clone)]
pub(super) struct Function {
    module: RawModule,
    raw: RawKernel,
    info: KernelInfo,
    most_dynamic_shared: usize,
}

impl Call {
    /// Text, and what the stand-in's compilers make, both end in a zero. A failure's log goes to `log`.
    pub unsafe fn load_module(self, image: *const c_char, log: &mut String) -> Reply<Handle> {
        let device = self.current_outside_capture()?;
        require(!image.is_null(), INVALID_VALUE, "the image is null")?;
        // SAFETY: the caller's image holds a zero.
        let image = unsafe { CStr::from_ptr(image) }.to_bytes();
        let ptx = match image.strip_prefix(BINARY_MAGIC) {
            Some(ptx) => ptx,
            None if self.vendor == Vendor::Cuda => image,
            None => return Err(INVALID_IMAGE.into()),
        };
        // SAFETY: the mock checks PTX.
        let module =
            unsafe { MOCK.load_module(device, ptx) }.inspect_err(|error| *log = error.cause().into())?;
        Ok(OBJECTS.modules.insert(module))
    }

    pub fn unload_module(self, module: Handle) -> Reply {
        self.require_current(OBJECTS.modules.get(module)?.device)?;
        self.current_outside_capture()?;
        let module = OBJECTS.modules.remove(module)?;
        OBJECTS.functions.retain(|function| function.module != module);
        // SAFETY: the module was live.
        Ok(unsafe { MOCK.unload_module(module) }?)
    }

    pub unsafe fn function(self, module: Handle, name: *const c_char) -> Reply<Handle> {
        self.require_current(OBJECTS.modules.get(module)?.device)?;
        require(!name.is_null(), INVALID_VALUE, "the name is null")?;
        let module = OBJECTS.modules.get(module)?;
        // SAFETY: the module is live, and the name is a C string.
        let (raw, info) = match unsafe { MOCK.kernel(module, &CStr::from_ptr(name).to_string_lossy()) } {
            Err(error) if matches!(error.kind(), ErrorKind::InvalidKernel | ErrorKind::InvalidArgument) => {
                return Err(NOT_FOUND.into());
            }
            found => found?,
        };
        let most = match self.vendor {
            Vendor::Cuda => DEFAULT_SHARED_MEMORY,
            Vendor::Hip => self.info(module.device as i32)?.max_shared_memory_per_block,
        };
        let most_dynamic_shared = most.saturating_sub(info.static_shared_memory);
        Ok(OBJECTS.functions.insert(Function { module, raw, info, most_dynamic_shared }))
    }

    pub fn function_attribute(self, function: Handle, attribute: u32) -> Reply<i32> {
        let Function { info, raw, .. } = OBJECTS.functions.get(function)?;
        match attribute {
            0 => {
                Ok(info.max_threads_per_block.unwrap_or(self.info(raw.device as i32)?.max_threads_per_block)
                    as i32)
            }
            1 => Ok(info.static_shared_memory as i32),
            // The local memory of a thread.
            3 => Ok(0),
            // The target of the function's PTX, here taken to be the device's.
            5 => Ok(self.info(raw.device as i32)?.ptx_target.unwrap_or(0) as i32),
            _ => Err(misuse(INVALID_VALUE, "that attribute is not modelled")),
        }
    }

    pub fn allow_dynamic_shared(self, handle: Handle, bytes: i32) -> Reply {
        let Function { info, raw, .. } = OBJECTS.functions.get(handle)?;
        let most = self.info(raw.device as i32)?.max_shared_memory_per_block - info.static_shared_memory;
        require((0..=most as i32).contains(&bytes), INVALID_VALUE, "the device has less shared memory")?;
        OBJECTS.functions.update(handle, |function| function.most_dynamic_shared = bytes as usize)
    }

    /// Where each parameter lies. An integer or a pointer is aligned to its size, and so at most is the rest.
    pub fn parameters(self, function: Handle) -> Reply<Vec<std::ops::Range<usize>>> {
        let mut end = 0usize;
        let place = |size: usize| {
            let start = end.next_multiple_of((size & size.wrapping_neg()).clamp(1, 8));
            end = start + size;
            start..end
        };
        Ok(OBJECTS.functions.get(function)?.info.parameter_sizes.into_iter().flatten().map(place).collect())
    }

    pub fn occupancy(self, function: Handle, threads: i32, shared: usize) -> Reply<i32> {
        let function = OBJECTS.functions.get(function)?;
        self.require_current(function.raw.device)?;
        if shared > function.most_dynamic_shared {
            return Ok(0);
        }
        // SAFETY: the kernel is live.
        Ok(unsafe { MOCK.blocks_per_multiprocessor(function.raw, threads as u32, shared) }? as i32)
    }

    pub unsafe fn launch(
        self,
        handle: Handle,
        launch: Launch,
        stream: Handle,
        pointers: *const *const u8,
    ) -> Reply {
        let (function, fields) = (OBJECTS.functions.get(handle)?, self.parameters(handle)?);
        self.require_current(function.raw.device)?;
        let fits = launch.shared_memory <= function.most_dynamic_shared;
        require(fits, INVALID_VALUE, "the kernel was not allowed that much shared memory")?;
        require(fields.is_empty() || !pointers.is_null(), INVALID_VALUE, "the arguments are missing")?;
        let escapes = launch.cooperative && self.is_hip_before(7, 0) && self.is_capturing(stream)?;
        require(
            !escapes,
            CAPTURE_UNSUPPORTED,
            "HIP 6 would run a cooperative launch instead of capturing it",
        )?;
        let mut bytes = vec![0; fields.last().map_or(0, |last| last.end)];
        // SAFETY: the caller has a pointer to each argument, and vouches for what the kernel touches.
        unsafe {
            for (index, field) in fields.iter().enumerate() {
                bytes[field.clone()]
                    .copy_from_slice(std::slice::from_raw_parts(*pointers.add(index), field.len()));
            }
            let arguments = RawArguments { bytes: &bytes, fields: &fields };
            self.enqueue(stream, |stream| Ok(MOCK.launch(stream, function.raw, &launch, arguments)?))
        }
    }
}
