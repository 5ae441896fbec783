//! Large transfers, many small copies and permuted copies, timed until they are done.

use criterion::Criterion;
use cudarc::driver::{result, sys};
use symgpu::prelude::*;
use symgpu::{Copies, CopyRange, Pod, StridedCopy};
use symgpu_driver::Library;

use crate::contest::Contest;
use crate::{Gpu, Outcome, random};

const LARGE: usize = 256 << 20;

pub fn pageable(criterion: &mut Criterion, Gpu { stream, cudarc }: &Gpu) -> Outcome {
    let values = random::<u8>(LARGE);
    let (mut ours, theirs) = (stream.zeros::<u8>(LARGE)?, stream.upload(&values)?);
    stream.synchronize()?;
    let (address, on) = (theirs.view().address(), cudarc.cu_stream());
    let (wait, their_wait) = (|| stream.synchronize().unwrap(), || cudarc.synchronize().unwrap());
    // SAFETY: both ends have that size, and outlive the wait.
    let upload = || unsafe { result::memcpy_htod_async(address, &values, on) }.unwrap();
    let has_run = Contest::new("256 MiB pageable upload")
        .until_done("driver", upload, their_wait)
        .until_done("symgpu", || stream.write(&mut ours, &values).unwrap(), wait)
        .run(criterion);
    assert!(!has_run || stream.download(&ours)? == values);

    let (mut landed, mut their_landed) = (vec![0; LARGE], vec![0u8; LARGE]);
    // SAFETY: as above.
    let download = || unsafe { result::memcpy_dtoh_async(&mut their_landed, address, on) }.unwrap();
    let has_run = Contest::new("256 MiB pageable download")
        .until_done("driver", download, their_wait)
        .until_done("symgpu", || stream.read(&mut landed, &theirs).unwrap(), wait)
        .run(criterion);
    assert!(!has_run || (landed == values && their_landed == values));
    Ok(())
}

/// `cuMemcpyBatchAsync` as CUDA 13 has it. cudarc declares it only when built against that toolkit.
type BatchCopy = unsafe extern "C" fn(
    *const u64,
    *const u64,
    *const usize,
    usize,
    *const [u32; 6],
    *const usize,
    usize,
    sys::CUstream,
) -> i32;

pub fn many(criterion: &mut Criterion, Gpu { stream, cudarc }: &Gpu) -> Outcome {
    const COUNT: usize = 256;
    const BYTES: usize = 4096;
    /// `CUmemcpyAttributes` that ask for stream order and nothing else.
    const IN_STREAM_ORDER: [u32; 6] = [1, 0, 0, 0, 0, 0];
    // SAFETY: the library is the driver, and that is the function's signature.
    let batch = unsafe {
        let driver = Library::find("the NVIDIA driver", "SYMGPU_CUDA_LIBRARY", &["libcuda.so.1"])?;
        driver.function::<BatchCopy>("cuMemcpyBatchAsync_v2")
    };
    let Ok(batch) = batch.inspect_err(|why| println!("256 copies of 4 KiB: skipped: {why}")) else {
        return Ok(());
    };

    // Apart and shuffled, so that no two can be joined.
    let mut targets: Vec<_> = (0..COUNT).map(|index| index * 2 * BYTES).collect();
    fastrand::shuffle(&mut targets);
    let places = || targets.iter().enumerate().map(|(index, &to)| (to, index * 2 * BYTES));
    let values = random::<u8>(2 * COUNT * BYTES);
    let (from, mut to, raw_to) =
        (stream.upload(&values)?, stream.zeros(values.len())?, stream.zeros::<u8>(values.len())?);
    stream.synchronize()?;
    let ranges: Vec<_> = places().map(|(to, from)| CopyRange::new(to, from, BYTES)).collect();
    let (raw_targets, raw_sources): (Vec<_>, Vec<_>) = places()
        .map(|(to, at)| (raw_to.view().address() + to as u64, from.view().address() + at as u64))
        .unzip();
    let raw = || {
        let (to, from, on) = (raw_targets.as_ptr(), raw_sources.as_ptr(), cudarc.cu_stream());
        // SAFETY: the ranges are in bounds and apart.
        let status = unsafe { batch(to, from, [BYTES; COUNT].as_ptr(), COUNT, &IN_STREAM_ORDER, &0, 1, on) };
        assert_eq!(status, 0);
    };
    let has_run = Contest::new("256 copies of 4 KiB")
        .until_done("cuMemcpyBatchAsync", raw, || cudarc.synchronize().unwrap())
        .until_done(
            "symgpu",
            || stream.copy_ranges(&mut to, &from, &ranges).unwrap(),
            || stream.synchronize().unwrap(),
        )
        .run(criterion);
    if has_run {
        let mut expected = vec![0; values.len()];
        places().for_each(|(to, from)| expected[to..][..BYTES].copy_from_slice(&values[from..][..BYTES]));
        assert!(stream.download(&to)? == expected && stream.download(&raw_to)? == expected);
    }
    Ok(())
}

pub fn permuted(criterion: &mut Criterion, gpu: &Gpu) -> Outcome {
    let values = random::<u64>(LARGE / 8);
    permutations::<u32>(criterion, gpu, &values, [256, 512, 512])?;
    permutations::<u32>(criterion, gpu, &values, [405, 406, 407])?;
    permutations::<u64>(criterion, gpu, &values, [256, 256, 512])?;
    permutations::<u16>(criterion, gpu, &values, [512, 512, 512])?;
    permutations::<u8>(criterion, gpu, &values, [512, 512, 1024])
}

fn permutations<T: Pod + PartialEq>(
    criterion: &mut Criterion,
    gpu: &Gpu,
    bytes: &[u64],
    extents: [usize; 3],
) -> Outcome {
    const ORDERS: [(&str, [usize; 3]); 5] =
        [("021", [0, 2, 1]), ("102", [1, 0, 2]), ("120", [1, 2, 0]), ("201", [2, 0, 1]), ("210", [2, 1, 0])];
    let (stream, len) = (&gpu.stream, extents.iter().product());
    let values: &[T] = &bytemuck::cast_slice(bytes)[..len];
    let (from, mut plain) = (&stream.upload(values)?, stream.alloc(len)?);
    let mut results = ORDERS.iter().map(|_| stream.alloc(len)).collect::<symgpu::Result<Vec<_>>>()?;
    let (name, wait) =
        (format!("permuted {extents:?} of {}", std::any::type_name::<T>()), || stream.synchronize().unwrap());
    let mut contest =
        Contest::new(&name).until_done("plain copy", || stream.copy(&mut plain, from).unwrap(), wait);
    for ((label, order), to) in ORDERS.into_iter().zip(&mut results) {
        let copy = StridedCopy::new(extents).permute(order);
        contest = contest.until_done(label, move || stream.copy_strided(to, from, copy).unwrap(), wait);
    }
    if contest.run(criterion) {
        let mut got = vec![T::zeroed(); len];
        for ((_, order), result) in ORDERS.into_iter().zip(&results) {
            stream.read(&mut got, result)?;
            let strides = order.map(|axis| [extents[1] * extents[2], extents[2], 1][axis]);
            let [_, rows, columns] = order.map(|axis| extents[axis]);
            for at in (0..100_000).map(|_| fastrand::usize(..len)).chain([0, len - 1]) {
                let source = at / columns / rows * strides[0]
                    + at / columns % rows * strides[1]
                    + at % columns * strides[2];
                assert!(got[at] == values[source], "{name}, {order:?}: element {at}");
            }
        }
    }
    Ok(())
}
