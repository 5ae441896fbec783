//! Teams within teams.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{exercise, same_everywhere};
use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_team!(12, a_split_follows_colour_and_key).ranks(4),
        on_team!(12, a_stride_picks_its_ranks).ranks(4),
        on_team!(12, a_grid_has_rows_and_columns).ranks(6),
        on_team!(13, bad_splits_are_refused).ranks(2),
        on_team!(14, teams_come_and_go_in_any_order).ranks(4),
        on_team!(14, overlapping_teams_live_at_once).ranks(4),
        on_team!(15, a_rank_without_descriptors_is_named).ranks(3).processes(),
    ]
}

/// `part` must consist of these ranks of `team`, in this order.
fn expect_ranks(cx: &Context, team: &Team, part: &Team, ranks: &[usize]) -> Verdict {
    assert_eq!(part.all_gather(team.rank())?, ranks);
    for rank in 0..team.size() {
        assert_eq!(team.translate_rank(rank, part)?, ranks.iter().position(|&member| member == rank));
    }
    assert_eq!(part.translate_rank(part.rank(), team)?, Some(team.rank()));
    exercise(cx, part)
}

fn a_split_follows_colour_and_key(cx: &Context, team: Team) -> Verdict {
    let (color, key) = [(7, 9), (usize::MAX, 0), (7, 2), (7, 2)][team.rank()];
    let part = team.split(color, key)?;
    expect_ranks(cx, &team, &part, if color == 7 { &[2, 3, 0] } else { &[1] })?;
    if let Some(inner) = part.subset((team.rank() != 3).then_some(team.rank()))? {
        expect_ranks(cx, &team, &inner, if color == 7 { &[0, 2] } else { &[1] })?;
    }
    Ok(())
}

fn a_stride_picks_its_ranks(cx: &Context, team: Team) -> Verdict {
    for (start, stride, ranks) in [(1, 2, &[1, 3][..]), (3, -1, &[3, 2, 1]), (2, 0, &[2])] {
        let part = team.split_strided(start, stride, ranks.len())?;
        assert_eq!(part.is_some(), ranks.contains(&team.rank()));
        part.map_or(Ok(()), |part| expect_ranks(cx, &team, &part, ranks))?;
    }
    Ok(())
}

fn a_grid_has_rows_and_columns(cx: &Context, team: Team) -> Verdict {
    let (grid, first, column) = (team.grid(2, 3)?, team.rank() / 3 * 3, team.rank() % 3);
    expect_ranks(cx, &team, &grid.row, &[first, first + 1, first + 2])?;
    expect_ranks(cx, &team, &grid.column, &[column, column + 3])?;
    assert_eq!(grid.row.translate_rank(column, &grid.column)?, Some(team.rank() / 3));
    assert_eq!(grid.row.translate_rank((column + 1) % 3, &grid.column)?, None);
    Ok(())
}

fn bad_splits_are_refused(cx: &Context, team: Team) -> Verdict {
    for (start, stride, count) in
        [(0, 1, 3), (2, 1, 1), (0, 0, 2), (0, -1, 2), (0, 1, 0), (1, isize::MAX, usize::MAX)]
    {
        team.split_strided(start, stride, count).fails_with(ErrorKind::InvalidArgument)?;
    }
    team.grid(3, 1).fails_with(ErrorKind::InvalidArgument)?.mentions(&["3 by 1"])?;
    team.grid(usize::MAX, usize::MAX - 1).fails_with(ErrorKind::InvalidArgument)?;
    let differs = team.grid(1 + team.rank(), 2 - team.rank()).fails_with(ErrorKind::Mismatch)?;
    same_everywhere(&team, differs)?.mentions(&["2 by 1 on rank 1"])?;
    team.split_strided(team.rank(), 1, 1).fails_with(ErrorKind::Mismatch)?;
    team.translate_rank(2, &team).fails_with(ErrorKind::InvalidArgument)?;
    let unrelated = cx.team_options().join(cx.platform(), &TeamId::new()?, 0, 1)?;
    team.translate_rank(0, &unrelated).fails_with(ErrorKind::InvalidArgument)?;
    exercise(cx, &team)
}

fn expect_sum(cx: &Context, team: &Team, part: &Team, sum: f32) -> Verdict {
    let (stream, communicator) = (cx.stream()?, Communicator::new(part)?);
    let mut values = stream.upload(&[team.rank() as f32 + 1.0; 5])?;
    communicator.all_reduce_in_place(&stream, &mut values, Reduce::Sum)?;
    expect_same(&stream.download(&values)?, &[sum; 5])
}

fn teams_come_and_go_in_any_order(cx: &Context, team: Team) -> Verdict {
    let reversed_pair = || team.split_strided(1, -1, 2);
    expect_sum(cx, &team, &team.split(0, 0)?, 10.0)?;
    if let Some(pair) = reversed_pair()? {
        assert_eq!((pair.rank(), pair.size()), (1 - team.rank(), 2));
        expect_sum(cx, &team, &pair, 3.0)?;
    }
    let (four, pair) = (team.split(0, 0)?, reversed_pair()?);
    expect_sum(cx, &team, &four, 10.0)?;
    pair.as_ref().map_or(Ok(()), |pair| expect_sum(cx, &team, pair, 3.0))?;
    drop(team);
    exercise(cx, &four)?;
    drop(four);
    pair.map_or(Ok(()), |pair| exercise(cx, &pair))
}

fn overlapping_teams_live_at_once(cx: &Context, team: Team) -> Verdict {
    let without = |absent| team.subset((team.rank() != absent).then_some(0));
    let parts = (0..4).map(without).collect::<Result<Vec<_>>>()?;
    let stream = cx.stream()?;
    let mut cells = Vec::new();
    for (index, part) in parts.iter().enumerate().filter_map(|(index, part)| Some((index, part.as_ref()?))) {
        // Heaps of different shapes, so that no offset is right by chance.
        let (padding, cell) = (part.alloc::<u8>(1000 * index)?, part.alloc::<[usize; 2]>(1)?);
        part.put(&stream, &cell, &stream.upload(&[[index, part.rank()]])?, (part.rank() + 1) % 3)?;
        part.barrier(&stream)?;
        cells.push((cell, [index, (part.rank() + 2) % 3], padding));
    }
    cells.iter().try_for_each(|(cell, expected, _)| expect_same(&stream.download(cell)?, &[*expected]))
}

/// Rank 1 has one more descriptor to spare in each round, so each call that opens one fails in its turn.
fn a_rank_without_descriptors_is_named(cx: &Context, team: Team) -> Verdict {
    let limit = getrlimit(Resource::Nofile);
    let lowered = Rlimit { current: Some(limit.current.unwrap_or(u64::MAX).min(1024)), ..limit };
    for spare in 0..100 {
        cx.platform().settle(TIMEOUT)?;
        setrlimit(Resource::Nofile, lowered).expect("a process can lower its limit");
        let open = || std::fs::File::open("/dev/null").ok().filter(|_| team.rank() == 1);
        let mut files: Vec<_> = std::iter::from_fn(open).collect();
        files.truncate(files.len().saturating_sub(spare));
        let split = team.split(0, team.size() - team.rank() / 2);
        drop(files);
        setrlimit(Resource::Nofile, limit).expect("a process can restore its limit");
        match split {
            Ok(part) if spare > 0 => return exercise(cx, &part),
            Ok(_) => panic!("the split needed no descriptor"),
            Err(error) => {
                assert!(spare > 0 || error.cause().contains("Too many open files"), "{error}");
                assert_eq!(same_everywhere(&team, error)?.rank(), Some(1));
            }
        }
    }
    panic!("100 descriptors were too few for a split");
}
