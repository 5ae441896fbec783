//! A million random allocations, copies and drops over four streams, which must leave memory flat.

use criterion::Criterion;
use symgpu::{Buffer, Device, Result};

use crate::{Gpu, Outcome, random};

const STEPS: usize = 1_000_000;
const REPORTS: usize = 10;
const LIVE: usize = 64;
const LARGEST: usize = 1 << 20;
/// How much either memory may grow over the second half.
const SLACK: u64 = 32 << 20;

/// A buffer that holds the first bytes of the pattern, and the stream that used it last.
type Live = (Buffer<u8>, usize);

fn resident_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

pub fn million_steps(criterion: &mut Criterion, gpu: &Gpu) -> Outcome {
    // One long run is what matters. Criterion only applies its filter.
    let mut is_chosen = false;
    criterion.bench_function("soak: read the resident size", |bencher| {
        is_chosen = true;
        bencher.iter(resident_bytes);
    });
    if is_chosen {
        soak(gpu.stream.device())?;
    }
    Ok(())
}

fn soak(device: &Device) -> Result<()> {
    device.trim();
    let streams = (0..4).map(|_| device.stream()).collect::<Result<Vec<_>>>()?;
    let pattern = random::<u8>(LARGEST);
    let whole = streams[0].upload(&pattern)?;
    streams[0].synchronize()?;
    let mut live: Vec<Option<Live>> = (0..LIVE).map(|_| None).collect();
    let mut levels = Vec::new();
    for step in 1..=STEPS {
        let (index, len) =
            (fastrand::usize(..streams.len()), fastrand::usize(1..=LARGEST >> fastrand::u32(..12)));
        let (stream, slot) = (&streams[index], &mut live[fastrand::usize(..LIVE)]);
        let mut made = if fastrand::bool() { stream.alloc(len)? } else { device.alloc(len)? };
        match slot.take().filter(|(old, _)| old.len() >= len) {
            Some((old, last)) => {
                stream.wait(&streams[last].record()?)?;
                stream.copy(&mut made, &old.slice(..len)?)?;
            }
            None => stream.copy(&mut made, &whole.slice(..len)?)?,
        }
        *slot = Some((made, index));
        if step.is_multiple_of(STEPS / REPORTS) {
            for (buffer, last) in live.iter().flatten() {
                assert!(streams[*last].download(buffer)? == pattern[..buffer.len()]);
            }
            let (host, used) = (resident_bytes(), device.info().total_memory - device.free_memory()?);
            let calls = device.memory_usage().driver_allocations;
            println!(
                "{step:>8} steps: host {} KiB, device {} KiB, {calls} driver allocations",
                host >> 10,
                used >> 10
            );
            levels.push([host, used]);
        }
    }
    let (half, end) = (levels[REPORTS / 2 - 1], levels[REPORTS - 1]);
    assert!(end[0] <= half[0] + SLACK && end[1] <= half[1] + SLACK, "memory grew from {half:?} to {end:?}");
    Ok(())
}
