//! Pinned memory that a failed team's work has written.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_team!(13, pinned_results_of_a_failed_team_are_refused).ranks(2),
        on_team!(13, pinned_results_of_a_failed_graph_are_refused).ranks(2),
        on_team!(13, pinned_results_from_before_a_failure_stay_good).ranks(2),
    ]
}

/// Reads as a program does that polls the buffer and never waits for the stream.
fn poll(cx: &Context, pinned: &Pinned<u32>) -> Result<Vec<u32>> {
    loop {
        match pinned.as_slice() {
            Err(error) if error.kind() == ErrorKind::Busy => cx.pause(),
            outcome => return outcome.map(<[u32]>::to_vec),
        }
    }
}

fn pinned_results_of_a_failed_team_are_refused(cx: &Context, parent: Team) -> Verdict {
    let team = parent.split(0, 0)?;
    let (stream, communicator) = (cx.stream()?, Communicator::new(&team)?);
    let (source, mut direct, mut copied) =
        (cx.device().pinned_from(&[1; 4])?, cx.device().pinned(4)?, cx.device().pinned(4)?);
    if team.rank() == 1 {
        parent.host_barrier()?;
        team.abort("on purpose");
        return team.check().fails_with(ErrorKind::Aborted).map(drop);
    }
    let (mut sums, mut reused) = (stream.alloc::<u32>(4)?, cx.device().pinned_from(&[1; 4])?);
    let read_elsewhere = |pinned: &Pinned<u32>| -> Result<()> {
        let other = cx.stream()?;
        other.copy(&mut other.alloc(4)?, pinned).and_then(|()| other.synchronize())
    };
    read_elsewhere(&reused)?;
    communicator.all_reduce_in_place(&stream, &mut direct, Reduce::Sum)?;
    stream.copy(&mut sums, &source)?;
    stream.copy(&mut reused, &sums)?;
    stream.copy(&mut copied, &sums)?;
    parent.host_barrier()?;
    // The failure outlives the stream.
    drop(stream);
    poll(cx, &copied).fails_with(ErrorKind::Aborted)?;
    expect_same(&poll(cx, &source)?, &[1; 4])?;
    // Streams that read the results before and after do not hide it.
    (0..3).try_for_each(|_| read_elsewhere(&reused))?;
    poll(cx, &reused).fails_with(ErrorKind::Aborted)?;
    drop((communicator, team));
    // With the team gone, the failure comes at most once more, and the buffers serve again.
    let _ = direct.as_slice();
    direct.as_mut_slice()?.fill(7);
    expect_same(direct.as_slice()?, &[7; 4])
}

fn pinned_results_of_a_failed_graph_are_refused(cx: &Context, team: Team) -> Verdict {
    let (stream, communicator) = (cx.stream()?, Communicator::new(&team)?);
    let mut sums = cx.device().pinned_from(&[1; 4])?;
    let graph = stream.capture(|stream| communicator.all_reduce_in_place(stream, &mut sums, Reduce::Sum))?;
    team.host_barrier()?;
    if team.rank() == 0 {
        stream.replay(&graph)?;
        drop(graph);
        team.abort("on purpose");
        poll(cx, &sums).fails_with(ErrorKind::Aborted)?;
    } else {
        let has_failed = || Ok(team.check().err());
        cx.platform().wait_for(&"rank 0 to abort", TIMEOUT, has_failed)?;
    }
    Ok(())
}

fn pinned_results_from_before_a_failure_stay_good(cx: &Context, team: Team) -> Verdict {
    let (stream, communicator) = (cx.stream()?, Communicator::new(&team)?);
    let (mut early, mut late) = (cx.device().pinned_from(&[1; 4])?, cx.device().pinned(4)?);
    communicator.all_reduce_in_place(&stream, &mut early, Reduce::Sum)?;
    stream.synchronize()?;
    team.host_barrier()?;
    if team.rank() == 0 {
        communicator.all_reduce_in_place(&stream, &mut late, Reduce::Sum)?;
        team.abort("on purpose");
        poll(cx, &late).fails_with(ErrorKind::Aborted)?;
        late.as_mut_slice().fails_with(ErrorKind::Aborted)?;
    }
    expect_same(early.as_slice()?, &[2; 4])
}
