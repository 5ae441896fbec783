//! The device header's one-sided operations.

use super::neighbours;
use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_team!(10, threads_warps_and_blocks_put_with_signal).ranks(3),
        on_team!(10, threads_warps_and_blocks_move_rows).ranks(3),
        on_team!(11, remote_atomics_lose_no_update).ranks(3),
        on_team!(12, grids_meet_within_and_across_ranks).ranks(2),
        on_team!(13, a_bad_peer_in_a_kernel_fails_the_team).ranks(2),
        on_team!(14, another_librarys_launch_gets_the_teams_arguments).ranks(2),
    ]
}

/// The last warp is not whole, whatever a warp's size.
const THREADS: u32 = 72;

fn kernel(team: &Team, name: &str) -> Result<Kernel> {
    team.agree(test_kernels!("device").kernel(team.device(), name))
}

fn threads_warps_and_blocks_put_with_signal(cx: &Context, team: Team) -> Verdict {
    let (stream, ring, (_, previous)) = (cx.stream()?, kernel(&team, "ring")?, neighbours(&team));
    let groups = [THREADS, THREADS.div_ceil(cx.device().info().warp_size), 1];
    for (scope, groups) in (0u32..).zip(groups) {
        for count in [0, 21, 148, 1040] {
            let len = groups as usize * count;
            let data = |rank: usize| cx.random_for::<u8>((len + rank) as u64, len);
            let (inbox, signals) = (team.alloc::<u8>(len)?, team.zeros::<u64>(groups as usize)?);
            let (from, out) = (stream.upload(&data(team.rank()))?, stream.alloc::<u8>(len)?);
            let arguments: [&dyn Argument; _] =
                [&team, &scope, &inbox.symmetric(), &from, &out, &count, &signals.symmetric()];
            // SAFETY: each buffer has `count` bytes, or one signal, for each group.
            unsafe { stream.launch(&ring, Launch::new(1, THREADS), &arguments) }?;
            expect_same(&stream.download(&out)?, &data(previous))?;
            expect_same(&stream.download(&signals)?, &vec![1; groups as usize])?;
        }
    }
    Ok(())
}

fn threads_warps_and_blocks_move_rows(cx: &Context, team: Team) -> Verdict {
    let (stream, rows, (_, previous)) = (cx.stream()?, kernel(&team, "rows")?, neighbours(&team));
    for scope in 0u32..3 {
        for (count, length, stride) in [(90, 1, 3), (3, 45, 47)] {
            let data = |rank: usize| cx.random_for::<u32>((count + rank) as u64, count * length);
            let (grid, done) = (team.zeros::<u32>(count * stride)?, team.zeros::<u64>(1)?);
            let (from, out) = (stream.upload(&data(team.rank()))?, stream.alloc::<u32>(count * length)?);
            let shape = ByValue([count, length, stride, length].map(|n| n as u64));
            let arguments: [&dyn Argument; _] =
                [&team, &scope, &grid.symmetric(), &from, &out, &shape, &done.signal(0)?];
            // SAFETY: the buffers hold the rows.
            unsafe { stream.launch(&rows, Launch::new(1, THREADS), &arguments) }?;
            team.wait_signal(&stream, done.signal(0)?, Compare::Equal, 9)?;
            expect_same(&stream.download(&out)?, &data(team.rank()))?;
            let padded = |row: &[u32]| [row, &vec![0; stride - length]].concat();
            expect_same(
                &stream.download(&grid)?,
                &data(previous).chunks(length).flat_map(padded).collect::<Vec<_>>(),
            )?;
        }
    }
    Ok(())
}

fn remote_atomics_lose_no_update(cx: &Context, team: Team) -> Verdict {
    const ALL: u64 = 3 * 20;
    let (stream, atomics) = (cx.stream()?, kernel(&team, "atomics")?);
    let (mut wide, narrow) = (team.alloc::<u64>(6)?, team.zeros::<i32>(3)?);
    let (mut single, twice, tickets) =
        (team.alloc::<f32>(3)?, team.zeros::<f64>(1)?, stream.alloc::<u64>(20)?);
    stream.write(&mut wide, &[0, 0, 0, u64::MAX, 0, 0])?;
    stream.write(&mut single, &[1.0, 0.0, 4.0])?;
    team.barrier(&stream)?;
    let arguments: [&dyn Argument; _] = [
        &team,
        &wide.symmetric(),
        &narrow.symmetric(),
        &single.symmetric(),
        &twice.symmetric(),
        &tickets,
        &1u32,
    ];
    // SAFETY: the buffers have the cells that the kernel names.
    unsafe { stream.launch(&atomics, Launch::new(1, 20), &arguments) }?;
    team.barrier(&stream)?;

    let mine: [u64; 20] = stream.download(&tickets)?.try_into().expect("there are 20");
    let mut tickets = team.all_gather(mine)?.concat();
    tickets.sort_unstable();
    expect_same(&tickets, &(0..ALL).collect::<Vec<_>>())?;
    if team.rank() != 1 {
        return expect_same(&stream.download(&single)?, &[1.0, 0.0, 4.0]);
    }
    let (wide, bits) = (stream.download(&wide)?, (1 << ALL) - 1);
    expect_same(&wide[..4], &[ALL, bits, bits, !bits])?;
    assert_eq!(wide[4] + wide[5], ALL * (ALL + 1) / 2, "each exchanged value should come out once");
    expect_same(&stream.download(&narrow)?, &[-120, 77, 1])?;
    expect_same(&stream.download(&single)?, &[31.0, 5.5, 4.0])?;
    expect_same(&stream.download(&twice)?, &[15.0])
}

fn grids_meet_within_and_across_ranks(cx: &Context, team: Team) -> Verdict {
    let (stream, rotate, rounds) = (cx.stream()?, kernel(&team, "rotate")?, 3);
    // Grids of different sizes, one after the other, share the barrier's word.
    for blocks in [cx.scale(3, 40), 1, 2] {
        let len = blocks * 32;
        let data = |rank: usize| cx.random_for::<u32>(rank as u64, len);
        let (mut cells, spare) = (team.alloc::<u32>(len)?, stream.alloc::<u32>(len)?);
        stream.write(&mut cells, &data(team.rank()))?;
        // SAFETY: there is a cell for each thread, and so few blocks are all resident.
        unsafe {
            stream.launch(
                &rotate,
                Launch::new(blocks as u32, 32),
                &[&team, &cells.symmetric(), &spare, &rounds],
            )
        }?;
        let mut expected: Vec<_> =
            data(1 - team.rank()).iter().map(|value| value.wrapping_add(rounds)).collect();
        expected.rotate_left(32 * rounds as usize % len);
        expect_same(&stream.download(&cells)?, &expected)?;
    }
    Ok(())
}

fn a_bad_peer_in_a_kernel_fails_the_team(cx: &Context, team: Team) -> Verdict {
    let (stream, put_to, cells) = (cx.stream()?, kernel(&team, "put_to")?, team.zeros::<u64>(1)?);
    if team.rank() == 1 {
        // SAFETY: the header checks the peer.
        unsafe { stream.launch(&put_to, Launch::new(1, 1), &[&team, &cells.symmetric(), &2u32]) }?;
    }
    let met = team.barrier(&stream).and_then(|()| stream.synchronize());
    met.fails_with(ErrorKind::InvalidArgument)?.mentions(&["rank 1", "peer 2"])?;
    drop(team);
    expect_same(&stream.download(&cells)?, &[0])
}

fn another_librarys_launch_gets_the_teams_arguments(cx: &Context, team: Team) -> Verdict {
    if !team.has_native_atomics() {
        return skip("its kernel adds to a peer's word");
    }
    let (stream, put_to, cells) = (cx.stream()?, kernel(&team, "put_to")?, team.zeros::<u64>(1)?);
    // Plain values tell the stream nothing of the team, just as a launch with `<<<>>>` does not.
    let launch = |peer: u32| {
        stream.with_native_arguments(&[&team, &cells.symmetric()], |_, parameters| {
            let team = ByValue(bytemuck::pod_read_unaligned::<[u64; 5]>(parameters[0]));
            let cells = ByValue(bytemuck::pod_read_unaligned::<[u64; 2]>(parameters[1]));
            // SAFETY: the values are the kernel's parameters, and the header checks the peer.
            unsafe { stream.launch(&put_to, Launch::new(1, 1), &[&team, &cells, &peer]) }
        })?
    };
    launch(1 - team.rank() as u32)?;
    team.barrier(&stream)?;
    expect_same(&stream.download(&cells)?, &[3])?;
    team.host_barrier()?;
    launch(2)
        .and_then(|()| stream.synchronize())
        .fails_with(ErrorKind::InvalidArgument)?
        .mentions(&["peer 2"])
}
