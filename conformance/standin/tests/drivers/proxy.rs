//! When the DMA proxy's thread looks at its rings. Under a simulator it does not sleep in this way.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use symgpu_hal::extend::{HostWords, Usage};
use symgpu_hal::raw::WordOp;
use symgpu_hal::{Launch, Platform, Result, Stream};
use symgpu_team::{DmaQueues, TeamOptions};

use crate::child::on_each;
use crate::rig::CUDA_13;

/// Half of what the thread sleeps for when no launch has a table.
const HALF_DOZE: Duration = Duration::from_millis(25);

fn naps() -> u32 {
    let threads = fs::read_dir("/proc/self/task").unwrap();
    let mut statuses =
        threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("status")).ok());
    let status = statuses.find(|status| status.contains("symgpu DMA")).unwrap_or_default();
    let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    count.map_or(0, |count| count.trim().parse().unwrap())
}

/// Waits for a spell in which the thread does, or does not, wake more often than dozing explains.
fn expect_alert(alert: bool) {
    let is_alert = || {
        let (start, before) = (Instant::now(), naps());
        sleep(20 * HALF_DOZE);
        HALF_DOZE * (naps() - before) > start.elapsed()
    };
    assert!(
        (0..20).any(|_| is_alert() == alert),
        "the thread is never {}",
        if alert { "alert" } else { "asleep" }
    );
}

fn expect_alert_while_queued(stream: &Stream, queue: impl FnOnce() -> Result<()>) -> Result<()> {
    let (gate, mut usage) = (HostWords::new(stream.device(), 1)?, Usage::new());
    gate.add_to(&mut usage);
    // SAFETY: the usage keeps the word.
    stream.submit("hold", usage.may_wait(), |backend, raw| unsafe {
        backend.word_ops(raw, &[WordOp::WaitEqual(gate.address(0), 1)])
    })?;
    queue()?;
    // The ring alone would keep it alert for a moment.
    sleep(4 * HALF_DOZE);
    expect_alert(true);
    gate.store(0, 1);
    stream.synchronize()?;
    expect_alert(false);
    Ok(())
}

#[test]
fn the_proxy_polls_only_while_a_launch_has_its_table() {
    on_each(&[CUDA_13], &[], |driver| {
        let platform = Platform::new(driver.load().unwrap());
        let outcome = TeamOptions::new().threads(&platform, 1, |team| {
            let module = team.device().load_ptx(include_str!("../../../src/cases/dma/dma.ptx"))?;
            let (kernel, stream) = (module.kernel("put_unflushed")?, team.device().stream()?);
            let (queues, inbox) = (DmaQueues::new(&team)?, team.zeros::<u8>(200)?);
            let outbox = stream.upload(&[7u8; 200])?;
            // SAFETY: these are the kernel's parameters.
            let launch = || unsafe {
                stream.launch(
                    &kernel,
                    Launch::new(1, 1),
                    &[&queues, &inbox.symmetric(), &outbox, &200u64, &0u32],
                )
            };
            let graph = stream.capture(|_| launch())?;
            expect_alert(false);
            expect_alert_while_queued(&stream, launch)?;
            expect_alert_while_queued(&stream, || stream.replay(&graph))?;
            // No flush has helped the thread.
            assert_eq!(stream.download(&inbox)?, [7; 200]);
            Ok(())
        });
        outcome.unwrap();
    });
}
