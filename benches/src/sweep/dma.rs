//! Timing and checking a kernel's puts through DMA queues.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use symgpu::{Buffer, DmaQueues, Kernel, Launch, OneSided, Result, SymmetricBuffer};

use super::Measurement;
use super::collective::POISON;
use super::data::Sequence;
use super::timer::Timer;

struct Relay<'a> {
    timer: &'a Timer<'a>,
    kernel: Kernel,
    queues: DmaQueues,
    inbox: SymmetricBuffer<u8>,
    message: Buffer<u8>,
    arrivals: SymmetricBuffer<u64>,
}

impl<'a> Relay<'a> {
    fn new(timer: &'a Timer<'a>, bytes: usize) -> Result<Self> {
        let (team, stream, device) = (timer.team, timer.stream, timer.team.device());
        let module = symgpu::load_code(device, include_str!("dma.ptx"), include_str!("dma.cu"));
        let kernel = team.agree(module.and_then(|module| module.kernel("relay")))?;
        let (queues, arrivals) = (DmaQueues::new(team)?, team.zeros(2)?);
        let (mut inbox, mut message) = (team.alloc(bytes)?, team.agree(stream.alloc(bytes))?);
        Sequence::input(timer.sweep.data_type, team.rank(), bytes).write(stream, &mut message)?;
        stream.fill(&mut inbox, POISON)?;
        team.barrier(stream)?;
        Ok(Self { timer, kernel, queues, inbox, message, arrivals })
    }

    fn launch(&self, laps: u32) -> Result<()> {
        let Self { queues, inbox, message, arrivals, .. } = self;
        let bytes = message.len() as u64;
        // SAFETY: these are the parameters of `relay`, which flushes before it ends.
        unsafe {
            let arguments: [&dyn symgpu::Argument; 6] =
                [queues, &inbox.symmetric(), message, &bytes, &arrivals.symmetric(), &laps];
            self.timer.stream.launch(&self.kernel, Launch::new(1, 1), &arguments)
        }
    }

    fn check(&self, time_us: f64) -> Result<Measurement> {
        let sent = Sequence::input(self.timer.sweep.data_type, self.timer.previous(), self.inbox.len());
        Ok(Measurement::new(time_us, sent.count_wrong(self.timer.stream, &self.inbox, 0, 0.0)?, "host-proxy"))
    }
}

pub(super) fn busy(timer: &Timer<'_>, bytes: usize) -> Result<Measurement> {
    let relay = Relay::new(timer, bytes)?;
    relay.launch(timer.sweep.warmups)?;
    let round = timer.time_rounds(|| relay.launch(timer.iterations))?;
    relay.check(round / f64::from(timer.iterations) / timer.team.size() as f64)
}

/// The time is that of the slowest lap, launch included, over the proxy threads that it wakes.
pub(super) fn after_idling(timer: &Timer<'_>, bytes: usize) -> Result<Measurement> {
    let (team, laps) = (timer.team, timer.sweep.iterations.unwrap_or(3).max(1));
    // The driver's threads and the ranks' own sleeping are not the table's cost.
    let without_table = (0..laps.div_ceil(3)).map(|_| idle_for_a_second(timer)).sum::<Result<f64>>()?
        / f64::from(laps.div_ceil(3));
    let relay = Relay::new(timer, bytes)?;
    relay.launch(1)?;
    let (mut slowest, mut with_table) = (0.0, 0.0);
    for _ in 0..laps {
        with_table += idle_for_a_second(timer)? / f64::from(laps);
        slowest = timer.time_once(|| relay.launch(1))?.max(slowest);
    }
    // The tables of a GPU share a thread within each process.
    let devices = team.all_gather(team.device().ordinal() as u64)?.into_iter().collect::<BTreeSet<_>>().len();
    let (proxies_here, proxies) = if team.is_one_process() { (devices, devices) } else { (1, team.size()) };
    let share = (with_table - without_table) / proxies_here as f64;
    let share = team.all_gather(share)?.into_iter().fold(0.0, f64::max);
    Ok(Measurement { idle_cpu: Some(share), ..relay.check(slowest / proxies as f64)? })
}

/// The share of a core that the process uses meanwhile.
fn idle_for_a_second(timer: &Timer<'_>) -> Result<f64> {
    timer.stream.synchronize()?;
    timer.team.host_barrier()?;
    // After a put, the proxy takes this long to slow down to its idle pace.
    std::thread::sleep(Duration::from_millis(50));
    let (start, used) = (Instant::now(), processor_time());
    std::thread::sleep(Duration::from_secs(1));
    Ok((processor_time() - used).div_duration_f64(start.elapsed()))
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}
