//! A team that gives its memory back for a while.

use crate::author::*;
use crate::cases::team::exercise;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_team!(13, buffers_communicators_and_graphs_survive_sleep).ranks(2),
        on_team!(13, sleep_gives_the_memory_back).ranks(2),
        on_team!(14, work_is_refused_during_sleep).ranks(2),
        on_team!(14, a_team_may_be_dropped_during_sleep).ranks(2),
        on_team!(15, a_wake_without_memory_can_be_repeated).ranks(2),
    ]
}

fn buffers_communicators_and_graphs_survive_sleep(cx: &Context, team: Team) -> Verdict {
    let communicator = Communicator::with_options(&team, CommunicatorOptions::new().scratch_bytes(64 << 10))?;
    let (stream, mut values) = (cx.stream()?, team.alloc::<u32>(100)?);
    stream.fill(&mut values, 1 + team.rank() as u32)?;
    let graph =
        stream.capture(|stream| communicator.all_reduce_in_place(stream, &mut values, Reduce::Sum))?;
    for sum in [3, 6] {
        // The team waits for this replay before it sleeps.
        stream.replay(&graph)?;
        team.sleep()?;
        team.wake()?;
        expect_same(&stream.download(&values)?, &[sum; 100])?;
    }
    communicator.all_reduce_in_place(&stream, &mut values, Reduce::Sum)?;
    expect_same(&stream.download(&values)?, &[12; 100])?;
    exercise(cx, &team)
}

fn sleep_gives_the_memory_back(cx: &Context, team: Team) -> Verdict {
    let bytes = cx.scale(4 << 20, 256 << 20);
    let (_buffer, backend) = (team.alloc::<u8>(bytes)?, cx.platform().backend());
    let free = || {
        team.agree(backend.free_memory(team.device().ordinal()))
            .and_then(|free| team.host_barrier().map(|()| free))
    };
    let (before, released) = (free()?, team.sleep()?);
    if team.transport() == NodeTransport::Host {
        return skip("the heap is in host memory");
    }
    let gained = free()?.saturating_sub(before);
    assert!(
        released >= bytes && gained >= bytes as u64 / 10 * 9,
        "it gave back {released} bytes, and the driver has {gained} more"
    );
    Ok(team.wake()?)
}

fn work_is_refused_during_sleep(cx: &Context, team: Team) -> Verdict {
    let (stream, mut buffer, dropped) = (cx.stream()?, team.zeros::<u32>(4)?, team.zeros::<u32>(1 << 20)?);
    let mut plain = stream.upload(&[7u32; 4])?;
    let copy = stream.capture(|stream| stream.copy(&mut plain, &buffer))?;
    let barrier = stream.capture(|stream| team.barrier(stream))?;
    team.wake().fails_with(ErrorKind::InvalidState)?.mentions(&["not asleep"])?;
    team.sleep()?;
    let refused = |result: Result<()>| result.fails_with(ErrorKind::InvalidState)?.mentions(&["asleep"]);
    refused(stream.fill(&mut buffer, 1))?;
    refused(stream.download(&buffer).map(drop))?;
    refused(team.put(&stream, &buffer, &plain, 0))?;
    refused(team.barrier(&stream))?;
    refused(stream.replay(&copy))?;
    refused(stream.replay(&barrier))?;
    refused(team.alloc::<u8>(1).map(drop))?;
    refused(team.sleep().map(drop))?;
    // The hosts, other memory and other teams go on.
    expect_same(&stream.download(&plain)?, &[7; 4])?;
    exercise(cx, &team.split(0, 0)?)?;
    drop(dropped);
    team.wake()?;
    stream.replay(&barrier)?;
    stream.replay(&copy)?;
    expect_same(&stream.download(&plain)?, &[0; 4])
}

fn a_team_may_be_dropped_during_sleep(cx: &Context, team: Team) -> Verdict {
    let (stream, part) = (cx.stream()?, team.split(0, 0)?);
    let buffer = part.zeros::<u32>(4)?;
    part.sleep()?;
    drop(part);
    stream.download(&buffer).fails_with(ErrorKind::InvalidState)?;
    drop(buffer);
    exercise(cx, &team)
}

fn a_wake_without_memory_can_be_repeated(cx: &Context, team: Team) -> Verdict {
    if team.transport() == NodeTransport::Host {
        return skip("the heap is in host memory");
    }
    let (stream, values) = (cx.stream()?, cx.random::<u32>(100));
    let (mut small, _large) = (team.alloc::<u32>(100)?, team.alloc::<u8>(4 << 20)?);
    stream.write(&mut small, &values)?;
    team.sleep()?;
    // The scope makes rank 1 fail as a full device would, without filling one that other ranks share.
    let scope = (team.rank() == 1).then(NoGrowth::enter);
    team.wake().fails_with(ErrorKind::GrowthForbidden)?.mentions(&["rank 1"])?;
    drop(scope);
    stream.download(&small).fails_with(ErrorKind::InvalidState)?;
    team.wake()?;
    expect_same(&stream.download(&small)?, &values)
}
