//! Random collectives for as long as the suite is told, while memory stays flat.

use std::time::Instant;

use super::generate::{self, Shape};
use super::machine::Machine;
use crate::author::*;

/// What the driver and the host's allocator may keep for themselves as they warm up.
const SLACK: u64 = 64 << 20;

#[derive(Debug)]
struct Footprint {
    /// Buffers, pinned buffers and symmetric buffers.
    in_use: [usize; 3],
    heap: usize,
    /// The whole card's.
    device: u64,
    /// The process's resident bytes.
    host: u64,
}

impl Footprint {
    fn measure(team: &Team) -> Result<Self> {
        let device = team.device();
        team.host_barrier()?;
        team.platform().settle(TIMEOUT)?;
        device.trim();
        team.trim()?;
        team.host_barrier()?;
        let pages = std::fs::read_to_string("/proc/self/statm")
            .ok()
            .and_then(|text| text.split(' ').nth(1)?.parse().ok());
        let footprint = Self {
            in_use: [device.memory_usage().in_use, device.pinned_usage().in_use, team.heap_usage().in_use],
            heap: team.heap_usage().reserved,
            device: device.info().total_memory - device.free_memory()?,
            host: pages.unwrap_or(0u64) * rustix::param::page_size() as u64,
        };
        team.host_barrier()?;
        Ok(footprint)
    }
}

pub fn soak(cx: &Context, team: Team) -> Verdict {
    // Most programs are small, where calls come fastest. Every eighth has large messages.
    let shape = |number: u64| Shape {
        ranks: team.size(),
        streams: 1,
        len: if number.is_multiple_of(8) { cx.scale(512, 1 << 19) } else { cx.scale(128, 1 << 12) },
        actions: if number.is_multiple_of(8) { 20 } else { cx.scale(20, 200) },
        graphs: true,
        ..Shape::default()
    };
    let (machine, start) = (Machine::new(cx, &shape(0), Some(&team))?, Instant::now());
    let (mut programs, mut collectives) = (0, 0);
    let mut run_until = |time: Duration| -> Verdict<Footprint> {
        loop {
            collectives += machine.run(&generate::program(cx.rng(programs), &shape(programs)))?;
            programs += 1;
            if team.all_gather(u8::from(start.elapsed() >= time))?[0] == 1 {
                return Ok(Footprint::measure(&team)?);
            }
        }
    };
    let (warm, end) = (run_until(cx.soak() / 4)?, run_until(cx.soak())?);
    // A simulator's own records grow with the work that it has seen.
    let host_is_flat = cx.is_simulated() || end.host <= warm.host + SLACK;
    let flat = end.in_use == warm.in_use && end.heap <= warm.heap && end.device <= warm.device + SLACK;
    assert!(flat && host_is_flat, "memory grew from {warm:?} to {end:?}");
    if team.rank() == 0 {
        let mib = |from: u64, to: u64| format!("{} to {} MiB", from >> 20, to >> 20);
        let (device, host) = (mib(warm.device, end.device), mib(warm.host, end.host));
        cx.note(format!("{collectives} collectives on {} ranks; device {device}, host {host}", team.size()));
    }
    Ok(())
}
