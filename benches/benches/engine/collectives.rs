//! Collectives on registered memory, with factors, with counts on the device, and on raw pointers.

use cudarc::driver::CudaContext;
use symgpu::{AsView, AsViewMut, Error, PreMulSum, Reduce, Result, RowRange, Stream, ViewMut};

use crate::timer::{Bench, finish};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// The inputs repeat after this many elements. It is prime, so nothing that lands in the wrong place lines up.
const PERIOD: usize = 262_147;

fn period(rank: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(rank as u64);
    Vec::from_iter((0..PERIOD).map(|_| rng.f32() - 0.5))
}

/// `len` elements of the endless repetition of `period`, from `start` on.
fn repeated(period: &[f32], start: usize, len: usize) -> Vec<f32> {
    period.repeat((start % PERIOD + len).div_ceil(PERIOD))[start % PERIOD..][..len].to_vec()
}

impl Bench {
    fn write_input(&self, input: &mut impl AsViewMut<f32>) -> Result<()> {
        let len = input.view().len();
        self.stream.write(input, &repeated(&period(self.team.rank()), 0, len))
    }

    fn check_sum(&self, output: &impl AsView<f32>, factor: f32) -> Result<()> {
        let inputs = Vec::from_iter((0..self.team.size()).map(period));
        let sums = Vec::from_iter((0..PERIOD).map(|at| inputs.iter().map(|input| input[at] * factor).sum()));
        assert!(self.stream.download(output)? == repeated(&sums, 0, output.view().len()), "a sum is wrong");
        Ok(())
    }

    fn sizes<'a>(&self, sizes: &'a [usize]) -> &'a [usize] {
        self.scale(&[8 * KIB], sizes)
    }
}

pub fn registered(bench: &Bench) -> Result<()> {
    let Bench { team, comm, stream } = bench;
    for &bytes in bench.sizes(&[MIB, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB]) {
        let (len, calls) = (bytes / 4, bench.calls(bytes));
        let (mut own_output, mut own_input) = (stream.alloc::<f32>(len)?, stream.alloc::<f32>(len)?);
        let mut pairs = [
            (team.alloc(len)?, team.alloc(len)?),
            (team.register(stream, &mut own_output)?, team.register(stream, &mut own_input)?),
        ];
        let mut graphs = Vec::new();
        for (output, input) in &mut pairs {
            bench.write_input(input)?;
            graphs.push(bench.capture(calls, |stream| comm.all_reduce(stream, output, input, Reduce::Sum))?);
        }
        let work = format_args!("all-reduce of {} KiB", bytes / KIB);
        bench.compare_graphs(work, calls, &[("symmetric", &graphs[0]), ("registered", &graphs[1])])?;
        pairs.iter().try_for_each(|(output, _)| bench.check_sum(output, 1.0))?;
    }
    Ok(())
}

pub fn premultiplied(bench: &Bench) -> Result<()> {
    let Bench { team, comm, .. } = bench;
    for &bytes in bench.sizes(&[KIB, 64 * MIB]) {
        let (len, calls) = (bytes / 4, bench.calls(bytes));
        let (mut sums, mut scaled, mut input) = (team.alloc(len)?, team.alloc(len)?, team.alloc(len)?);
        bench.write_input(&mut input)?;
        let plain = bench.capture(calls, |stream| comm.all_reduce(stream, &mut sums, &input, Reduce::Sum))?;
        let factor = bench
            .capture(calls, |stream| comm.all_reduce(stream, &mut scaled, &input, PreMulSum::new(0.3)))?;
        let work = format_args!("all-reduce of {} KiB", bytes / KIB);
        bench.compare_graphs(work, calls, &[("sum", &plain), ("premultiplied", &factor)])?;
        bench.check_sum(&sums, 1.0).and_then(|()| bench.check_sum(&scaled, 0.3))?;
    }
    Ok(())
}

pub fn routed(bench: &Bench) -> Result<()> {
    let Bench { team, stream, .. } = bench;
    let full = [KIB, 16 * KIB, 256 * KIB, 4 * MIB, 256 * MIB].map(|bytes| (bytes, bytes));
    for &(bytes, room) in bench.scale(&[(KIB, 64 * KIB)][..], &[&full[..], &[(KIB, 4 * MIB)]].concat()) {
        let len = room / 4;
        let (mut first, mut second) = (team.alloc(len)?, team.alloc(len)?);
        route(bench, "symmetric", bytes, [first.view_mut(), second.view_mut()])?;
        let (mut first, mut second) = (stream.alloc(len)?, stream.alloc(len)?);
        route(bench, "ordinary", bytes, [first.view_mut(), second.view_mut()])?;
    }
    Ok(())
}

/// Each rank sends `bytes` in all, in equal parts. The outputs may have room for more.
fn route(
    bench: &Bench,
    kind: &str,
    bytes: usize,
    [mut first, mut second]: [ViewMut<'_, f32>; 2],
) -> Result<()> {
    let Bench { team, comm, stream } = bench;
    let (ranks, calls) = (team.size(), bench.calls(bytes));
    let piece = bytes / 4 / ranks;
    let ranges = Vec::from_iter((0..ranks).map(|rank| rank * piece..(rank + 1) * piece));
    let rows = Vec::from_iter(
        ranges.iter().map(|range| RowRange { start: range.start as u64, count: piece as u64 }),
    );
    let (mut input, to_each, mut from_each) =
        (stream.alloc(piece * ranks)?, stream.upload(&rows)?, stream.alloc(ranks)?);
    bench.write_input(&mut input)?;
    stream.fill(&mut first, f32::NAN).and_then(|()| stream.fill(&mut second, f32::NAN))?;
    let on_host =
        bench.capture(calls, |stream| comm.all_to_all_v(stream, &mut first, &ranges, &input, &ranges))?;
    let on_device = bench.capture(calls, |stream| {
        comm.all_to_all_v_on_device(stream, &mut second, &mut from_each, &input, &to_each, 1)
    })?;
    let work = format_args!("all-to-all-v of {} KiB into {} {kind} KiB", bytes / KIB, first.len() * 4 / KIB);
    bench.compare_graphs(work, calls, &[("host counts", &on_host), ("device counts", &on_device)])?;
    let expected =
        Vec::from_iter((0..ranks).map(|from| repeated(&period(from), team.rank() * piece, piece))).concat();
    for output in [first, second] {
        assert!(stream.download(&output.slice(..expected.len())?)? == expected, "an all-to-all-v is wrong");
    }
    assert_eq!(stream.download(&from_each)?, rows);
    Ok(())
}

/// Each call wraps its pointers anew, and in the last entrant names its stream too, as another library's operator does.
pub fn raw_pointer(bench: &Bench) -> Result<()> {
    let Bench { team, comm, stream } = bench;
    let (device, theirs) = (team.device(), team.device().stream()?);
    // A library with a stream of its own has made the device current.
    let is_cuda = team.platform().name() == "cuda";
    let _context = is_cuda.then(|| CudaContext::new(device.ordinal())).transpose().map_err(Error::other)?;
    for &bytes in bench.sizes(&[KIB, 64 * KIB, MIB, 16 * MIB]) {
        let (len, calls) = (bytes / 4, bench.calls(bytes));
        let (mut own, other, mut input) = (stream.alloc(len)?, stream.alloc::<f32>(len)?, stream.alloc(len)?);
        bench.write_input(&mut input)?;
        stream.synchronize()?;
        let (native, to, from) = (theirs.native()?, other.view().address(), input.view().address());
        let mut on_buffer = || {
            (0..calls).try_for_each(|_| comm.all_reduce(stream, &mut own, &input, Reduce::Sum))?;
            finish(stream)
        };
        // SAFETY: the stream and the buffers outlive the rounds, each of which waits for its work.
        let call = |stream: &Stream| unsafe {
            let (mut output, input) = (device.raw_view::<f32>(to, len)?, device.raw_view(from, len)?);
            comm.all_reduce(stream, &mut output, &input, Reduce::Sum)
        };
        let mut on_pointer = || (0..calls).try_for_each(|_| call(stream)).and_then(|()| finish(stream));
        // SAFETY: as above.
        let mut on_native_stream = || unsafe {
            (0..calls).try_for_each(|_| device.with_native_stream(native, call))?;
            device.with_native_stream(native, finish)
        };
        let work = format_args!("eager all-reduce of {} KiB", bytes / KIB);
        bench.compare(
            work,
            calls,
            &mut [
                ("own buffer", &mut on_buffer),
                ("raw pointer", &mut on_pointer),
                ("and native stream", &mut on_native_stream),
            ],
        )?;
        bench.check_sum(&own, 1.0).and_then(|()| bench.check_sum(&other, 1.0))?;
    }
    Ok(())
}
