//! Just enough of the CUDA driver to run a case. The process's end releases everything.

use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;

use libloading::Library;

use crate::Result;
use crate::case::{BUFFER_BYTES, Case};

const LIMIT_STACK_SIZE: i32 = 0;
const MAX_DYNAMIC_SHARED_SIZE_BYTES: i32 = 8;

/// Calls a driver function with arguments of the types given.
macro_rules! call {
    ($gpu:expr, $name:ident($($argument:expr => $ty:ty),*)) => {{
        let name = stringify!($name);
        // SAFETY: each use states the signature that cuda.h declares, and passes pointers to live values.
        let status = unsafe { $gpu.library.get::<unsafe extern "C" fn($($ty),*) -> i32>(name)?($($argument),*) };
        if status != 0 {
            return Err(format!("{name} failed with status {status}").into());
        }
    }};
}

pub struct Gpu {
    library: Library,
    context: usize,
}

/// A loaded module, with buffers of its own. It stays on the thread that loaded it.
pub struct Module<'a> {
    gpu: &'a Gpu,
    handle: *mut c_void,
    /// `a`, `b`, `c`, `out`, and null pointers for kernels that take more.
    pointers: [u64; 8],
}

impl Gpu {
    pub fn open() -> Result<Self> {
        // SAFETY: loading the CUDA driver runs only its own initialisers.
        let library =
            unsafe { Library::new("libcuda.so.1") }.map_err(|error| format!("no CUDA driver: {error}"))?;
        let mut gpu = Self { library, context: 0 };
        call!(gpu, cuInit(0 => u32));
        call!(gpu, cuDevicePrimaryCtxRetain(&mut gpu.context => *mut usize, 0 => i32));
        call!(gpu, cuCtxSetCurrent(gpu.context => usize));
        // Unoptimised recursion needs more than the default.
        call!(gpu, cuCtxSetLimit(LIMIT_STACK_SIZE => i32, 4096 => usize));
        Ok(gpu)
    }

    pub fn load(&self, ptx: &[u8]) -> Result<Module<'_>> {
        let (text, mut module) =
            (CString::new(ptx)?, Module { gpu: self, handle: null_mut(), pointers: [0; 8] });
        call!(self, cuCtxSetCurrent(self.context => usize));
        call!(self, cuModuleLoadData(&mut module.handle => *mut *mut c_void, text.as_ptr() => *const c_char));
        for pointer in &mut module.pointers[..4] {
            call!(self, cuMemAlloc_v2(pointer => *mut u64, BUFFER_BYTES => usize));
        }
        Ok(module)
    }
}

impl Module<'_> {
    pub fn run(&self, case: &Case, inputs: &[Vec<u8>; 3]) -> Result<Vec<u8>> {
        let (gpu, name, mut function) = (self.gpu, CString::new(case.kernel.as_str())?, null_mut());
        call!(gpu, cuModuleGetFunction(
            &mut function => *mut *mut c_void, self.handle => *mut c_void, name.as_ptr() => *const c_char
        ));
        call!(gpu, cuFuncSetAttribute(
            function => *mut c_void, MAX_DYNAMIC_SHARED_SIZE_BYTES => i32, case.shared as i32 => i32
        ));
        let mut out = vec![0; BUFFER_BYTES];
        for (pointer, bytes) in self.pointers.into_iter().zip(inputs.iter().chain([&out])) {
            call!(gpu, cuMemcpyHtoD_v2(pointer => u64, bytes.as_ptr() => *const u8, bytes.len() => usize));
        }
        let arguments = self.pointers.each_ref();
        let ([gx, gy, gz], [bx, by, bz]) = (case.grid, case.block);
        if case.cooperative {
            call!(gpu, cuLaunchCooperativeKernel(
                function => *mut c_void, gx => u32, gy => u32, gz => u32, bx => u32, by => u32, bz => u32,
                case.shared => u32, 0 => usize, arguments.as_ptr() => *const &u64
            ));
        } else {
            call!(gpu, cuLaunchKernel(
                function => *mut c_void, gx => u32, gy => u32, gz => u32, bx => u32, by => u32, bz => u32,
                case.shared => u32, 0 => usize, arguments.as_ptr() => *const &u64, 0 => usize
            ));
        }
        call!(gpu, cuMemcpyDtoH_v2(out.as_mut_ptr() => *mut u8, self.pointers[3] => u64, out.len() => usize));
        Ok(out)
    }
}
