//! The host's time for one small call.

use std::ffi::c_void;
use std::hint::black_box;
use std::ptr::null_mut;

use criterion::Criterion;
use cudarc::driver::{LaunchConfig, PushKernelArg, result, sys};
use symgpu::Launch;
use symgpu::prelude::*;

use crate::contest::Contest;
use crate::{Gpu, Outcome, random};

const TOUCH: &str = include_str!("touch.ptx");

pub fn launch(criterion: &mut Criterion, Gpu { stream, cudarc }: &Gpu) -> Outcome {
    let values = random::<u32>(2);
    let (a, b) = (stream.upload(&values[..1])?, stream.upload(&values[1..])?);
    let (sum, raw_sum) = (stream.zeros::<u32>(1)?, stream.zeros::<u32>(1)?);
    let kernel = stream.device().load_ptx(TOUCH)?.kernel("touch")?;
    stream.synchronize()?;

    let (their_a, their_b) = (cudarc.clone_htod(&values[..1])?, cudarc.clone_htod(&values[1..])?);
    let mut their_sum = cudarc.alloc_zeros::<u32>(1)?;
    let function = cudarc.context().load_module(TOUCH.into())?.load_function("touch")?;
    let shape = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };

    // SAFETY: the image ends in a zero, and the module is never unloaded.
    let raw_function = unsafe {
        let module = result::module::load_data(std::ffi::CString::new(TOUCH)?.as_ptr().cast())?;
        result::module::get_function(module, c"touch".into())?
    };
    let mut addresses = [&raw_sum, &a, &b].map(|buffer| buffer.view().address());
    let mut pointers = addresses.each_mut().map(|address| std::ptr::from_mut(address).cast::<c_void>());

    // SAFETY: each launch passes three words that outlive it.
    let (raw, ours, theirs) = unsafe {
        (
            || {
                let (on, pointers) = (cudarc.cu_stream(), pointers.as_mut_ptr());
                sys::cuLaunchKernel(raw_function, 1, 1, 1, 1, 1, 1, 0, on, pointers, null_mut())
                    .result()
                    .unwrap();
            },
            || stream.launch(&kernel, Launch::new(1, 1), &[&sum, &a, &b]).unwrap(),
            || {
                let mut launch = cudarc.launch_builder(&function);
                launch.arg(&mut their_sum).arg(&their_a).arg(&their_b).launch(shape).unwrap();
            },
        )
    };
    let has_run = Contest::new("launch with 3 buffers")
        .on_host("driver", raw, || cudarc.synchronize().unwrap())
        .on_host("symgpu", ours, || stream.synchronize().unwrap())
        .on_host("cudarc", theirs, || cudarc.synchronize().unwrap())
        .run(criterion);
    if has_run {
        for got in [stream.download(&raw_sum)?, stream.download(&sum)?, cudarc.clone_dtoh(&their_sum)?] {
            assert_eq!(got, [values[0].wrapping_add(values[1])]);
        }
    }
    Ok(())
}

pub fn copy(criterion: &mut Criterion, Gpu { stream, cudarc }: &Gpu) -> Outcome {
    const BYTES: usize = 4096;
    let values = random::<u8>(BYTES);
    let (from, mut to, raw_to) = (stream.upload(&values)?, stream.zeros(BYTES)?, stream.zeros::<u8>(BYTES)?);
    let (their_from, mut their_to) = (cudarc.clone_htod(&values)?, cudarc.alloc_zeros::<u8>(BYTES)?);
    stream.synchronize()?;
    let (target, source) = (raw_to.view().address(), from.view().address());
    // SAFETY: both buffers have that size, and outlive the copies.
    let raw =
        || unsafe { sys::cuMemcpyDtoDAsync_v2(target, source, BYTES, cudarc.cu_stream()) }.result().unwrap();
    let has_run = Contest::new("4 KiB copy")
        .on_host("driver", raw, || cudarc.synchronize().unwrap())
        .on_host("symgpu", || stream.copy(&mut to, &from).unwrap(), || stream.synchronize().unwrap())
        .on_host(
            "cudarc",
            || cudarc.memcpy_dtod(&their_from, &mut their_to).unwrap(),
            || cudarc.synchronize().unwrap(),
        )
        .run(criterion);
    if has_run {
        for got in [stream.download(&raw_to)?, stream.download(&to)?, cudarc.clone_dtoh(&their_to)?] {
            assert!(got == values);
        }
    }
    Ok(())
}

pub fn allocate(criterion: &mut Criterion, Gpu { stream, cudarc }: &Gpu) -> Outcome {
    const BYTES: usize = 1 << 20;
    // A live allocation keeps the driver's pool from shrinking, and a used block is the cache's usual state.
    let _keeps_the_pool = cudarc.alloc_zeros::<u8>(BYTES)?;
    drop(stream.zeros::<u8>(BYTES)?);
    let before = stream.device().memory_usage();
    // SAFETY: the memory is never used.
    let (raw, theirs) = unsafe {
        (
            || {
                result::free_async(
                    result::malloc_async(cudarc.cu_stream(), BYTES).unwrap(),
                    cudarc.cu_stream(),
                )
                .unwrap()
            },
            || drop(black_box(cudarc.alloc::<u8>(BYTES).unwrap())),
        )
    };
    Contest::new("allocate and drop 1 MiB")
        .until_done("driver", raw, || ())
        .until_done("symgpu", || drop(black_box(stream.alloc::<u8>(black_box(BYTES)).unwrap())), || ())
        .until_done("cudarc", theirs, || ())
        .run(criterion);
    assert_eq!(stream.device().memory_usage().driver_allocations, before.driver_allocations);
    Ok(())
}
