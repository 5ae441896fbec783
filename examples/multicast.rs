//! An all-reduce in a kernel of one's own, on a multicast buffer. The kernel is `multicast.cu`.

mod common;

use symgpu::prelude::*;
use symgpu::{Launch, Result, Team};

const RANKS: usize = 4;
const LEN: usize = 1000;

fn main() -> Result<()> {
    let platform = common::platform()?;
    let modes = Team::threads(&platform, RANKS, |team| {
        let device = team.device();
        // Only code for sm_90 has the switch's instructions. Elsewhere the same source goes through peer pointers.
        let ptx = match device.info().ptx_target {
            Some(90..) => include_str!("multicast_multimem.ptx"),
            _ => include_str!("multicast.ptx"),
        };
        let kernel = symgpu::load_code(device, ptx, include_str!("multicast.cu"))?.kernel("sum_ranks")?;
        let data = team.alloc_multicast::<f32>(LEN)?;
        let stream = device.stream()?;

        // SAFETY: these are the kernel's parameters, it stays within `LEN`, and its barriers have a deadline.
        unsafe { stream.launch(&kernel, Launch::new(2, 128), &[&team, &data.multicast(), &(LEN as u64)]) }?;

        assert_eq!(stream.download(&data)?, [(RANKS * (RANKS - 1) / 2) as f32; LEN]);
        Ok(data.mode().clone())
    })?;
    println!("every element is {} on {}; multicast: {}", RANKS * (RANKS - 1) / 2, platform.name(), modes[0]);
    Ok(())
}
