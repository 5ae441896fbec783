//! Teams on peer access and on host memory.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use symgpu_hal::raw::{Address, Backend, Layer, Layered, Ordinal, RawSegment, Sharing};

use crate::author::*;
use crate::cases::heap::mapped_host_memory;

pub(super) fn cases() -> Vec<Case> {
    let through_host = |options: TeamOptions| options.transport(NodeTransport::Host);
    vec![
        on_team!(5, the_transport_follows_the_links),
        Case::on_device(6, "a_refused_mapping_moves_all_ranks_to_host_memory", |cx| {
            falls_back(cx, Flaw::Refuses)
        }),
        Case::on_device(6, "lost_writes_move_all_ranks_to_host_memory", |cx| falls_back(cx, Flaw::LosesData)),
        on_device!(6, ranks_cannot_demand_different_transports),
        on_team!(7, everything_works_through_host_memory).team_options(through_host),
        on_device!(8, a_process_takes_the_device_of_its_local_rank),
        on_team!(9, teams_reuse_host_memory_while_a_kernel_waits).ranks(2).processes(),
        on_team!(10, a_bare_remote_atomic_is_right_or_refused),
        Case::on_team(
            10,
            "a_bare_atomic_on_host_memory_is_refused",
            a_bare_remote_atomic_is_right_or_refused,
        )
        .team_options(through_host),
    ]
}

/// Whether the environment forces a transport on every team.
fn forced() -> Option<NodeTransport> {
    std::env::var("SYMGPU_TRANSPORT").ok()?.parse().ok().filter(|&transport| transport != NodeTransport::Auto)
}

fn the_transport_follows_the_links(cx: &Context, team: Team) -> Verdict {
    let pairs = (0..team.size()).flat_map(|a| (0..team.size()).map(move |b| (a, b)));
    let links = pairs
        .map(|(a, b)| cx.platform().link(cx.ordinal_of(a), cx.ordinal_of(b)))
        .collect::<Result<Vec<_>>>()?;
    let has_access = links.iter().all(|link| link.peer_access) && forced() != Some(NodeTransport::Host);
    let expected = if has_access { NodeTransport::Peer } else { NodeTransport::Host };
    assert_eq!(team.transport(), expected, "{}", team.transport_reason());
    assert_eq!(team.has_native_atomics(), has_access && links.iter().all(|link| link.native_atomics));
    assert!(!has_access || links.iter().any(|link| link.kind == team.link_kind()));
    let reasons = team.all_gather_bytes(team.transport_reason().as_bytes())?;
    assert!(reasons.iter().all(|reason| !reason.is_empty() && *reason == reasons[0]));
    Ok(())
}

#[derive(Clone, Copy)]
enum Flaw {
    Refuses,
    /// The mapping leads to other memory than the peer's.
    LosesData,
}

/// Claims peer access everywhere, and breaks it from `victim` to all others.
struct BrokenPeerAccess {
    platform: Platform,
    victim: Ordinal,
    flaw: Flaw,
    decoys: Mutex<HashMap<Address, RawSegment>>,
}

// SAFETY: a decoy is live memory of the same size, which only the team's test touches.
#[allow(unsafe_op_in_unsafe_fn, reason = "each passes its caller's promise on")]
unsafe impl Layer for BrokenPeerAccess {
    fn inner(&self) -> &dyn Backend {
        self.platform.backend()
    }

    unsafe fn map_segment(&self, segment: RawSegment, bytes: usize, device: Ordinal) -> Result<Address> {
        match self.flaw {
            _ if device != self.victim || segment.device == device => {
                self.inner().map_segment(segment, bytes, device)
            }
            Flaw::Refuses => Err(Error::unsupported("the mapping was made to fail")),
            Flaw::LosesData => {
                let decoy = self.inner().create_segment(device, bytes, Sharing::Machine)?;
                self.inner()
                    .map_segment(decoy, bytes, device)
                    .inspect(|&at| _ = self.decoys.lock().insert(at, decoy))
            }
        }
    }

    unsafe fn unmap_segment(
        &self,
        segment: RawSegment,
        bytes: usize,
        device: Ordinal,
        at: Address,
    ) -> Result<()> {
        let decoy = self.decoys.lock().remove(&at);
        self.inner().unmap_segment(decoy.unwrap_or(segment), bytes, device, at)?;
        decoy.map_or(Ok(()), |decoy| self.inner().release_segment(decoy))
    }
}

fn falls_back(cx: &Context, flaw: Flaw) -> Verdict {
    let (own, victim) = (cx.device().ordinal(), cx.other_device()?.ordinal());
    if forced().is_some() || !cx.platform().link(own, victim)?.peer_access {
        return skip("it needs two devices with peer access, and the choice of transport");
    }
    let layer = BrokenPeerAccess { platform: cx.platform().clone(), victim, flaw, decoys: Mutex::default() };
    let (platform, options) =
        (Platform::new(Arc::new(Layered(layer))), cx.team_options().devices([own, victim]));
    let words = match flaw {
        Flaw::Refuses => "the mapping was made to fail",
        Flaw::LosesData => "rank 1 wrote to the memory of rank 0",
    };
    let verdicts = options.threads(&platform, 2, |team| {
        assert_eq!(team.transport(), NodeTransport::Host);
        assert!(team.transport_reason().contains(words), "{}", team.transport_reason());
        Ok(exchange_data(cx, &team))
    })?;
    verdicts.into_iter().collect::<Verdict>()?;
    let demanded = options.transport(NodeTransport::Peer).threads(&platform, 2, |_| Ok(())).err();
    demanded
        .ok_or_else(|| Stop::Fail("the team formed on peer access that does not work".into()))?
        .mentions(&[words])?;
    Ok(platform.settle(TIMEOUT)?)
}

fn ranks_cannot_demand_different_transports(cx: &Context) -> Verdict {
    let outcomes = cx.team_options().threads(cx.platform(), 2, |team| {
        let wanted = [NodeTransport::Host, NodeTransport::Peer][team.rank()];
        let gather = |bytes: &[u8]| Ok(team.all_gather_bytes(bytes)?.concat());
        Ok(cx.team_options().transport(wanted).join_with(cx.platform(), team.rank(), 2, gather).map(drop))
    })?;
    outcomes
        .into_iter()
        .try_for_each(|outcome| outcome.fails_with(ErrorKind::Mismatch)?.mentions(&["host on rank 0"]))
}

fn everything_works_through_host_memory(cx: &Context, team: Team) -> Verdict {
    assert_eq!((team.transport(), team.has_native_atomics()), (NodeTransport::Host, false));
    exchange_data(cx, &team)
}

/// Replays a graph that sums the ranks' values, and passes them round the ring between symmetric buffers.
fn exchange_data(cx: &Context, team: &Team) -> Verdict {
    let (stream, communicator) = (cx.stream_on(team.device())?, Communicator::new(team)?);
    let (rank, size, len) = (team.rank(), team.size(), cx.scale(300, 100_000));
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let (mut outbox, inbox, arrivals) =
        (team.alloc::<u32>(len)?, team.alloc::<u32>(len)?, team.zeros::<u64>(1)?);
    let (mut input, mut sum, mut fetched) = (stream.zeros::<u32>(len)?, stream.zeros(len)?, team.alloc(len)?);
    let graph = stream.capture(|stream| {
        stream.copy(&mut outbox, &input)?;
        team.put(stream, &inbox, &outbox, next)?;
        team.signal(stream, arrivals.signal(0)?, SignalOp::Add(1), 0)?;
        team.barrier(stream)?;
        team.get(stream, &mut fetched, &outbox, next)?;
        communicator.all_reduce(stream, &mut sum, &input, Reduce::Sum)?;
        team.barrier(stream)
    })?;
    for round in 1..=3 {
        let values = |rank: usize| cx.random_for::<u32>(round << 8 | rank as u64, len);
        stream.write(&mut input, &values(rank))?;
        stream.replay(&graph)?;
        let add =
            |sum: Vec<u32>, more: Vec<u32>| sum.iter().zip(more).map(|(a, b)| a.wrapping_add(b)).collect();
        expect_same(&stream.download(&sum)?, &(0..size).map(values).fold(vec![0; len], add))?;
        expect_same(&stream.download(&inbox)?, &values(previous))?;
        expect_same(&stream.download(&fetched)?, &values(next))?;
        expect_same(&stream.download(&arrivals)?, &[if rank == 0 { round * size as u64 } else { 0 }])?;
        team.host_barrier()?;
    }
    Ok(())
}

fn a_process_takes_the_device_of_its_local_rank(cx: &Context) -> Verdict {
    let Some(local_rank) =
        std::env::var("OMPI_COMM_WORLD_LOCAL_RANK").ok().and_then(|text| text.parse::<usize>().ok())
    else {
        return skip("it needs OMPI_COMM_WORLD_LOCAL_RANK");
    };
    let (platform, count) = (cx.platform(), cx.platform().device_count());
    let alone = TeamOptions::new().join_with(platform, 0, 1, |bytes| Ok(bytes.to_vec()))?;
    assert_eq!(alone.device().ordinal(), local_rank % count);
    // Ranks of one process have one local rank, which cannot place them.
    let ordinals = cx.team_options().threads(platform, 2, |team| {
        let gather = |bytes: &[u8]| Ok(team.all_gather_bytes(bytes)?.concat());
        Ok(TeamOptions::new().join_with(platform, team.rank(), 2, gather)?.device().ordinal())
    })?;
    assert_eq!(ordinals, [0, 1 % count]);
    Ok(())
}

fn teams_reuse_host_memory_while_a_kernel_waits(cx: &Context, team: Team) -> Verdict {
    let (waiting, stream, done) = (cx.stream()?, cx.stream()?, team.zeros::<u64>(1)?);
    let form_and_drop = |round: u8| -> Verdict<u64> {
        let gather = |bytes: &[u8]| Ok(team.all_gather_bytes(bytes)?.concat());
        let part = cx.team_options().transport(NodeTransport::Host).join_with(
            cx.platform(),
            team.rank(),
            2,
            gather,
        )?;
        let (inbox, message) = (part.zeros::<u8>(4)?, stream.upload(&[round; 4])?);
        part.put(&stream, &inbox.slice(..2)?, &message.slice(..2)?, 1 - part.rank())?;
        part.barrier(&stream)?;
        expect_same(&stream.download(&inbox)?, &[round, round, 0, 0])?;
        let mapped = mapped_host_memory()?;
        drop((inbox, part));
        cx.pause();
        Ok(team.host_barrier().map(|()| mapped)?)
    };
    let for_one_team = form_and_drop(1)?;
    team.wait_signal(&waiting, done.signal(0)?, Compare::AtLeast, 1)?;
    let mapped = (2..14).map(form_and_drop).collect::<Verdict<Vec<_>>>();
    team.signal(&stream, done.signal(0)?, SignalOp::Set(1), team.rank())?;
    waiting.synchronize()?;
    let most = mapped?.into_iter().max().unwrap_or(0);
    assert!(
        most <= 4 * for_one_team,
        "one team maps {for_one_team} bytes, and twelve in turn came to {most}"
    );
    Ok(())
}

fn a_bare_remote_atomic_is_right_or_refused(cx: &Context, team: Team) -> Verdict {
    let kernel = test_kernels!("atomics").kernel(team.device(), "add_directly")?;
    let (stream, words) = (cx.stream()?, team.zeros::<u64>(2)?);
    let (whole, part, signal) = (words.symmetric(), words.slice(1..)?.symmetric()?, words.signal(1)?);
    for word in [&whole as &dyn Argument, &part, &signal] {
        // SAFETY: the kernel adds to one word of rank 0.
        let launched = unsafe { stream.launch(&kernel, Launch::new(1, 32), &[word]) };
        if team.has_native_atomics() {
            launched?;
        } else {
            launched.fails_with(ErrorKind::Unsupported)?.mentions(&["add_directly", "native atomics"])?;
        }
    }
    team.barrier(&stream)?;
    let adds = if team.has_native_atomics() && team.rank() == 0 { 32 * team.size() as u64 } else { 0 };
    expect_same(&stream.download(&words)?, &[adds, 2 * adds])
}
