//! Puts and gets on a stream.

use super::neighbours;
use crate::author::*;
use crate::cases::team::both_ways;

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![
        on_team!(1, puts_and_gets_move_exactly_their_bytes).ranks(3),
        on_team!(1, the_local_side_may_be_pinned_or_symmetric).ranks(2),
        on_team!(2, strided_transfers_leave_the_gaps).ranks(2),
        on_team!(3, bad_transfers_are_refused).ranks(2),
    ];
    cases.extend(both_ways!(4, a_signal_follows_its_data, ranks(3)));
    cases.extend(both_ways!(4, added_signals_count_every_rank));
    cases
}

fn puts_and_gets_move_exactly_their_bytes(cx: &Context, team: Team) -> Verdict {
    let (stream, (next, previous)) = (cx.stream()?, neighbours(&team));
    for (offset, len) in [(0, 0), (1, 1), (3, 1000), (16, cx.scale(4099, 5 << 20))] {
        let data = |rank: usize| cx.random_for::<u8>(rank as u64, len);
        let (buffer, mut back) = (team.zeros::<u8>(offset + len + 5)?, stream.zeros::<u8>(len + 2)?);
        let window = buffer.slice(offset..offset + len)?;
        team.put(&stream, &window, &stream.upload(&data(team.rank()))?, next)?;
        team.fence(&stream)?;
        team.quiet(&stream)?;
        team.get(&stream, &mut back.slice_mut(1..=len)?, &window, next)?;
        team.barrier(&stream)?;
        expect_same(&stream.download(&buffer)?, &[vec![0; offset], data(previous), vec![0; 5]].concat())?;
        expect_same(&stream.download(&back)?, &[vec![0], data(team.rank()), vec![0]].concat())?;
    }
    Ok(())
}

fn the_local_side_may_be_pinned_or_symmetric(cx: &Context, team: Team) -> Verdict {
    let (stream, peer, data) = (cx.stream()?, 1 - team.rank(), cx.random::<u32>(50));
    let (buffer, mut back) = (team.alloc::<u32>(100)?, cx.device().pinned::<u32>(50)?);
    let (front, rear) = (buffer.slice(..50)?, buffer.slice(50..)?);
    team.put(&stream, &front, &cx.device().pinned_from(&data)?, team.rank())?;
    team.put(&stream, &rear, &front, peer)?;
    team.get(&stream, &mut back, &rear, peer)?;
    stream.synchronize()?;
    expect_same(back.as_slice()?, &data)
}

fn strided_transfers_leave_the_gaps(cx: &Context, team: Team) -> Verdict {
    let (stream, peer) = (cx.stream()?, 1 - team.rank());
    let many = cx.scale(300, 70_000);
    let shapes =
        [(3, 5, 7, 6), (4, 8, 16, 8), (many, 1, 2, 3), (2, many, many + 2, many), (5, 2, 4, 0), (3, 4, 4, 4)];
    for (count, length, remote, local) in shapes {
        let data = |rank: usize| cx.random_for::<u16>(rank as u64, (count - 1) * local + length);
        let buffer = team.zeros::<u16>((count - 1) * remote + length)?;
        let mut back = stream.zeros::<u16>(count * length)?;
        let rows = Strided::rows(count, length);
        team.put_strided(
            &stream,
            &buffer,
            &stream.upload(&data(team.rank()))?,
            rows.destination_stride(remote).source_stride(local),
            peer,
        )?;
        team.get_strided(&stream, &mut back, &buffer, rows.source_stride(remote), peer)?;
        team.barrier(&stream)?;
        let (mine, theirs) = (data(team.rank()), data(peer));
        let scattered = |at| if at % remote < length { theirs[at / remote * local + at % remote] } else { 0 };
        expect_same(&stream.download(&buffer)?, &(0..buffer.len()).map(scattered).collect::<Vec<_>>())?;
        let packed: Vec<_> = (0..back.len()).map(|at| mine[at / length * local + at % length]).collect();
        expect_same(&stream.download(&back)?, &packed)?;
    }
    // One column to another of the same matrix, as a periodic halo on one rank has it.
    let mut matrix = team.alloc::<u16>(6)?;
    stream.write(&mut matrix, &[0, 1, 2, 3, 4, 5])?;
    let column = Strided::rows(2, 1).destination_stride(3).source_stride(3);
    team.put_strided(&stream, &matrix, &matrix.slice(2..)?, column, team.rank())?;
    team.put_strided(&stream, &matrix, &matrix, Strided::rows(0, 9), peer)?;
    expect_same(&stream.download(&matrix)?, &[2, 1, 2, 5, 4, 5])
}

fn bad_transfers_are_refused(cx: &Context, team: Team) -> Verdict {
    let (stream, peer, other) = (cx.stream()?, 1 - team.rank(), team.split(0, 0)?);
    let (buffer, foreign, mut plain) =
        (team.zeros::<u64>(8)?, other.zeros::<u64>(8)?, stream.upload(&[1u64; 8])?);
    let (front, signal, add) = (buffer.slice(..4)?, buffer.signal(7)?, SignalOp::Add(1));
    let refused =
        |result: Result<()>, words| result.fails_with(ErrorKind::InvalidArgument)?.mentions(&[words]);
    refused(team.put(&stream, &buffer, &plain, 2), "no rank 2")?;
    refused(team.get(&stream, &mut plain, &buffer, usize::MAX), "no rank")?;
    refused(team.put(&stream, &front, &plain, peer), "lengths differ")?;
    refused(team.put(&stream, &plain, &buffer, peer), "not symmetric")?;
    refused(team.put(&stream, &foreign, &plain, peer), "another team")?;
    refused(team.put(&stream, &front, &buffer.slice(1..5)?, team.rank()), "overlap")?;
    refused(team.put_signal(&stream, &buffer, &plain, signal, add, peer), "signal lies in")?;
    refused(team.put_signal(&stream, &buffer, &plain, foreign.signal(0)?, add, peer), "another team")?;
    refused(team.signal(&stream, signal, add, 2), "no rank 2")?;
    refused(team.wait_signal(&stream, foreign.signal(0)?, Compare::Equal, 0), "another team")?;
    refused(buffer.signal(8).map(drop), "no signal 8")?;
    refused(buffer.signal(usize::MAX).map(drop), "no signal")?;
    refused(plain.view().symmetric().map(drop), "not symmetric")?;
    let strided = |rows| team.put_strided(&stream, &buffer, &plain, rows, peer);
    refused(strided(Strided::rows(3, 2).destination_stride(4)), "need 10")?;
    refused(strided(Strided::rows(2, 2).destination_stride(1)), "overlap")?;
    refused(strided(Strided::rows(2, 1).source_stride(usize::MAX)), "source")?;
    refused(strided(Strided::rows(usize::MAX, usize::MAX)), "destination")?;
    team.barrier(&stream)?;
    expect_same(&stream.download(&buffer)?, &[0; 8])
}

fn a_signal_follows_its_data(cx: &Context, team: Team) -> Verdict {
    let (stream, (next, previous)) = (cx.stream()?, neighbours(&team));
    let sizes = [(0, 0), (0, 4096), (1, 77), (4, 1001), (0, 64 << 10), (0, cx.scale(70_000, 32 << 20))];
    let signals = team.zeros::<u64>(1)?;
    for (round, (offset, len)) in (1..).zip(sizes) {
        let data = |rank: usize| cx.random_for::<u8>(100 * round + rank as u64, len);
        let buffer = team.alloc::<u8>(offset + len)?;
        let (window, signal) = (buffer.slice(offset..)?, signals.signal(0)?);
        let op = if round % 2 == 0 { SignalOp::Add(1) } else { SignalOp::Set(round) };
        team.put_signal(&stream, &window, &stream.upload(&data(team.rank()))?, signal, op, next)?;
        team.wait_signal(&stream, signal, Compare::Equal, round)?;
        expect_same(&stream.download(&window)?, &data(previous))?;
    }
    Ok(())
}

fn added_signals_count_every_rank(cx: &Context, team: Team) -> Verdict {
    let (stream, rank) = (cx.stream()?, team.rank());
    let (cells, arrivals) = (team.alloc::<usize>(team.size())?, team.zeros::<u64>(1)?);
    team.put(&stream, &cells.slice(rank..=rank)?, &stream.upload(&[rank])?, 0)?;
    team.signal(&stream, arrivals.signal(0)?, SignalOp::Add(1 << 40), 0)?;
    if rank == 0 {
        team.wait_signal(&stream, arrivals.signal(0)?, Compare::Equal, (team.size() as u64) << 40)?;
        expect_same(&stream.download(&cells)?, &(0..team.size()).collect::<Vec<_>>())?;
    }
    Ok(stream.synchronize()?)
}
