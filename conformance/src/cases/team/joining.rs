//! Ranks that find each other. The case's own team only carries ids and keeps the ranks in step.

use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Uid, geteuid};

use super::exercise;
use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_team!(6, ranks_join_by_id_again_and_again).ranks(3),
        on_team!(6, two_jobs_never_meet).ranks(4),
        on_team!(7, ranks_join_through_a_closure).ranks(3),
        on_team!(7, ranks_join_through_futures).ranks(3),
        on_team!(7, a_bad_all_gather_is_an_error).ranks(2).expects_timeouts(),
        on_team!(8, a_duplicate_rank_is_named).ranks(3),
        on_team!(8, different_sizes_are_named).ranks(3),
        on_team!(8, a_rank_that_never_comes_is_named).ranks(2).expects_timeouts(),
        on_team!(8, another_protocol_version_is_named).ranks(2),
        on_team!(9, stray_connections_harm_nothing).ranks(2),
        on_team!(9, another_user_cannot_join).ranks(2),
        on_team!(10, sibling_processes_share_a_heap).ranks(2).processes(),
        on_team!(11, nothing_outlives_a_team).ranks(2).processes(),
    ]
}

/// Rank 0's new id, which has travelled as text.
fn fresh_id(team: &Team) -> Verdict<TeamId> {
    let texts = team.all_gather_bytes(TeamId::new()?.to_string().as_bytes())?;
    Ok(String::from_utf8_lossy(&texts[0]).parse()?)
}

/// Keeps the rank on its device, whatever its number in the new team.
fn here(cx: &Context) -> TeamOptions {
    cx.team_options().devices([cx.device().ordinal()])
}

fn ranks_join_by_id_again_and_again(cx: &Context, team: Team) -> Verdict {
    let id = fresh_id(&team)?;
    for turn in 0..3 {
        let rank = (team.rank() + turn) % 3;
        let joined = here(cx).join(cx.platform(), &id, rank, 3)?;
        assert_eq!((joined.rank(), joined.size()), (rank, 3));
        exercise(cx, &joined)?;
    }
    "not an id".parse::<TeamId>().fails_with(ErrorKind::InvalidArgument)?;
    Team::join(cx.platform(), &id, 3, 3).fails_with(ErrorKind::InvalidArgument)?;
    Team::join(cx.platform(), &id, 0, 65).fails_with(ErrorKind::LimitExceeded).map(drop)
}

fn two_jobs_never_meet(cx: &Context, team: Team) -> Verdict {
    let (ids, job) = ([fresh_id(&team)?, fresh_id(&team)?], team.rank() % 2);
    let joined = here(cx).join(cx.platform(), &ids[job], team.rank() / 2, 2)?;
    assert_eq!(joined.all_gather(team.rank())?, [job, job + 2]);
    exercise(cx, &joined)
}

fn gather(team: &Team, bytes: &[u8]) -> Result<Vec<u8>> {
    let parts = team.all_gather_bytes(bytes)?;
    assert!(parts.iter().all(|part| part.len() == bytes.len()), "the ranks passed different lengths");
    Ok(parts.concat())
}

fn ranks_join_through_a_closure(cx: &Context, team: Team) -> Verdict {
    let join = |rank, size| here(cx).join_with(cx.platform(), rank, size, |bytes| gather(&team, bytes));
    join(team.rank().min(1), 3).fails_with(ErrorKind::Mismatch)?.mentions(&["rank 2", "rank 1"])?;
    let size = if team.rank() == 2 { 70 } else { 3 };
    join(team.rank(), size).fails_with(ErrorKind::Mismatch)?.mentions(&["70 on rank 2"])?;
    exercise(cx, &join(team.rank(), 3)?)
}

fn ranks_join_through_futures(cx: &Context, team: Team) -> Verdict {
    fn sendable<F: Future + Send>(future: F) -> F {
        future
    }
    let parent = &team;
    let mut bootstrap = bootstrap_fn(team.rank(), 3, |bytes| async move { gather(parent, &bytes) });
    exercise(cx, &here(cx).join_through(cx.platform(), &mut bootstrap)?)?;
    exercise(cx, &pollster::block_on(sendable(here(cx).join_async(cx.platform(), &mut bootstrap)))?)
}

fn a_bad_all_gather_is_an_error(cx: &Context, team: Team) -> Verdict {
    let options = here(cx).timeout(Duration::from_millis(50));
    for length in [0, 7, 40] {
        let noise = |_: &[u8]| Ok(cx.random(length));
        options.join_with(cx.platform(), team.rank(), 2, noise).fails_with(ErrorKind::InvalidArgument)?;
    }
    let broken = |_: &[u8]| Err(Error::new(ErrorKind::System, "the line is down"));
    options
        .join_with(cx.platform(), team.rank(), 2, broken)
        .fails_with(ErrorKind::System)?
        .mentions(&["line"])?;
    let mut silent = bootstrap_fn(team.rank(), 2, |_| std::future::pending());
    options.join_through(cx.platform(), &mut silent).fails_with(ErrorKind::Timeout)?;
    pollster::block_on(options.join_async(cx.platform(), &mut silent))
        .fails_with(ErrorKind::Timeout)
        .map(drop)
}

fn a_duplicate_rank_is_named(cx: &Context, team: Team) -> Verdict {
    let joined = here(cx).join(cx.platform(), &fresh_id(&team)?, team.rank().min(1), 3);
    joined.fails_with(ErrorKind::Mismatch)?.mentions(&["rank 1 joined twice"])
}

fn different_sizes_are_named(cx: &Context, team: Team) -> Verdict {
    let id = fresh_id(&team)?;
    if team.rank() == 2 {
        // It comes after the others have disagreed.
        cx.platform().sleep(Duration::from_millis(100));
    }
    let joined = here(cx).join(cx.platform(), &id, team.rank(), if team.rank() == 1 { 2 } else { 3 });
    joined.fails_with(ErrorKind::Mismatch)?.mentions(&["size", "2 on rank 1"])
}

fn a_rank_that_never_comes_is_named(cx: &Context, team: Team) -> Verdict {
    let options = here(cx).timeout(Duration::from_secs(1));
    let error =
        options.join(cx.platform(), &fresh_id(&team)?, team.rank() + 1, 3).fails_with(ErrorKind::Timeout)?;
    assert_eq!(error.rank(), Some(0));
    error.mentions(&["rank 0 of 3 did not join"])
}

/// A connection to the socket at which this case's rank 0 is waiting.
fn connect(id: TeamId, owner: Uid) -> Option<OwnedFd> {
    let name =
        SocketAddrUnix::new_abstract_name(format!("symgpu/{}/{id}", owner.as_raw()).as_bytes()).ok()?;
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).ok()?;
    net::connect(&socket, &name).ok().map(|()| socket)
}

fn connect_and_send(cx: &Context, id: TeamId, message: Option<&[u8]>) -> Verdict<OwnedFd> {
    let socket = cx.platform().wait_for(&"rank 0 to listen", TIMEOUT, || Ok(connect(id, geteuid())))?;
    if let Some(message) = message {
        net::send(&socket, message, SendFlags::NOSIGNAL).expect("the message should go out");
    }
    Ok(socket)
}

/// What rank 1 of 2 says first.
fn hello(id: TeamId, protocol: u32) -> Vec<u8> {
    [&b"symg"[..], &protocol.to_ne_bytes(), &id.to_bytes(), bytemuck::bytes_of(&[1u32, 2])].concat()
}

fn another_protocol_version_is_named(cx: &Context, team: Team) -> Verdict {
    let id = fresh_id(&team)?;
    let _kept_open =
        (team.rank() == 1).then(|| connect_and_send(cx, id, Some(&hello(id, 999)))).transpose()?;
    if team.rank() == 0 {
        let joined = here(cx).join(cx.platform(), &id, 0, 2);
        joined.fails_with(ErrorKind::Mismatch)?.mentions(&["protocol version", "999 on rank 1"])?;
    }
    Ok(team.host_barrier()?)
}

fn stray_connections_harm_nothing(cx: &Context, team: Team) -> Verdict {
    let id = fresh_id(&team)?;
    let mut strays = Vec::new();
    if team.rank() == 1 {
        let wrong_id = hello(TeamId::new()?, 1);
        for message in
            [&[][..], b"GET / HTTP/1.1\r\n\r\n", &cx.random(40_000), &hello(id, 1)[..31], &wrong_id]
        {
            strays.push(connect_and_send(cx, id, Some(message))?);
        }
        strays.push(connect_and_send(cx, id, None)?);
        drop(connect_and_send(cx, id, None)?);
    }
    exercise(cx, &here(cx).join(cx.platform(), &id, team.rank(), 2)?)
}

fn another_user_cannot_join(cx: &Context, team: Team) -> Verdict {
    const NOBODY: u32 = 65534;
    let (id, owner) = (fresh_id(&team)?, geteuid());
    let as_nobody = |work: &(dyn Fn() -> Option<OwnedFd> + Sync)| {
        let switch = || rustix::thread::set_thread_uid(Uid::from_raw(NOBODY)).map(|()| work());
        std::thread::scope(|scope| scope.spawn(switch).join().expect("the thread should not panic"))
    };
    if !owner.is_root() || as_nobody(&|| None).is_err() {
        return skip("only root can act as another user");
    }
    let mut _kept_open = None;
    if team.rank() == 1 {
        connect_and_send(cx, id, None)?;
        let socket = as_nobody(&|| connect(id, owner)).ok().flatten().expect("anybody can connect");
        // Refused either way: rank 0 may have hung up already. Admitted, it would take this rank's place.
        let _ = net::send(&socket, &hello(id, 1), SendFlags::NOSIGNAL);
        _kept_open = Some(socket);
    }
    exercise(cx, &here(cx).join(cx.platform(), &id, team.rank(), 2)?)
}

fn sibling_processes_share_a_heap(cx: &Context, team: Team) -> Verdict {
    assert!(!team.is_one_process() && team.members()[0].process != team.members()[1].process);
    let join = || {
        use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
        // Capabilities belong to a thread, so the rest of the process keeps its own.
        let mut sets = capabilities(None).expect("a thread can read its capabilities");
        sets.effective = CapabilitySet::empty();
        set_capabilities(None, sets).expect("a thread can give up its capabilities");
        exercise(cx, &here(cx).join(cx.platform(), &fresh_id(&team)?, team.rank(), 2)?)
    };
    std::thread::scope(|scope| scope.spawn(join).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Descriptors, the library's threads, and mappings of teams' shared memory.
pub(in crate::cases) fn resource_counts() -> [usize; 3] {
    let entries = |folder| std::fs::read_dir(folder).expect("/proc should be mounted").flatten();
    let is_watchdog = |task: &std::fs::DirEntry| {
        std::fs::read_to_string(task.path().join("comm"))
            .is_ok_and(|name| name.starts_with("symgpu watchdog"))
    };
    let maps = std::fs::read_to_string("/proc/self/maps").expect("/proc should be mounted");
    [
        entries("/proc/self/fd").count(),
        entries("/proc/self/task").filter(is_watchdog).count(),
        maps.matches("symgpu-team").count(),
    ]
}

/// Waits until the process holds no more than it did.
pub(in crate::cases) fn expect_released(cx: &Context, before: [usize; 3]) -> Verdict {
    cx.platform().settle(TIMEOUT)?;
    let is_back = || Ok((0..3).all(|kind| resource_counts()[kind] <= before[kind]).then_some(()));
    let waited = cx.platform().wait_for(&"the team's resources to go", Duration::from_secs(5), is_back);
    assert!(
        waited.is_ok(),
        "descriptors, threads and mappings went from {before:?} to {:?}",
        resource_counts()
    );
    Ok(())
}

fn nothing_outlives_a_team(cx: &Context, team: Team) -> Verdict {
    // The driver opens what it needs for good during the first.
    exercise(cx, &team.split(0, 0)?)?;
    cx.platform().settle(TIMEOUT)?;
    cx.pause();
    let before = resource_counts();
    let part = team.split(0, 0)?;
    let during = resource_counts();
    assert!(during[0] > before[0], "a live team should show: {before:?}, then {during:?}");
    drop(part);
    for _ in 0..3 {
        exercise(cx, &team.split(0, 0)?)?;
    }
    expect_released(cx, before)?;
    Ok(team.host_barrier()?)
}
