//! Queues that are held, so that what overtakes them shows on every schedule.

use super::{meet, neighbours, table};
use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![on_team!(4, a_held_queue_sends_no_signal), on_team!(5, a_flush_waits_for_each_held_queue).ranks(2)]
}

fn a_held_queue_sends_no_signal(cx: &Context, team: Team) -> Verdict {
    let (held, reader, queues) =
        (cx.stream()?, cx.stream()?, table(&team, DmaOptions::new().host_only(true))?);
    let (inbox, signals, outbox) = (team.zeros::<u8>(300)?, team.zeros::<u64>(1)?, held.zeros::<u8>(300)?);
    let (queue, hold) = (queues.queue(neighbours(&team).0, 0)?, Hold::new(&held)?);
    queue.wait(&held.record()?)?;
    queue.put_signal(&inbox, &outbox, signals.signal(0)?, 7)?;
    team.host_barrier()?;
    cx.pause();
    expect_same(&reader.download(&signals)?, &[0])?;
    team.host_barrier()?;
    hold.release();
    queue.flush()?;
    meet(&team, &reader)?;
    expect_same(&reader.download(&signals)?, &[7])
}

fn a_flush_waits_for_each_held_queue(cx: &Context, team: Team) -> Verdict {
    let (held, queues) = (cx.stream()?, table(&team, DmaOptions::new().channels(8).host_only(true))?);
    let (mut source, values) = (team.alloc(64)?, cx.random::<u32>(64));
    held.write(&mut source, &values)?;
    for channel in 0..8 {
        let (queue, mut landing) = (queues.queue(team.rank(), channel)?, cx.device().pinned(64)?);
        let (hold, platform) = (Hold::new(&held)?, cx.platform().clone());
        queue.wait(&held.record()?)?;
        queue.get(&mut landing, &source)?;
        let releaser = Task::spawn(cx.platform(), move || {
            platform.sleep(Duration::from_millis(5));
            hold.release();
            Ok(())
        })?;
        queues.flush()?;
        expect_same(landing.as_slice()?, &values)?;
        releaser.join()?;
    }
    Ok(())
}
