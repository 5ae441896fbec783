//! Many copies in one launch.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::on_device(4, "a_few_ranges_are_copied", |cx| ranges_are_copied(cx, 20)),
        Case::on_device(4, "dozens_of_ranges_are_copied", |cx| ranges_are_copied(cx, cx.scale(40, 300))),
        Case::on_device(4, "hundreds_of_ranges_are_copied", |cx| ranges_are_copied(cx, cx.scale(340, 3000))),
        on_device!(4, a_graph_keeps_a_batch_s_buffers_and_table),
        on_device!(5, a_bad_copy_refuses_its_whole_batch),
    ]
}

fn ranges_are_copied(cx: &Context, count: usize) -> Verdict {
    let (stream, mut rng, source) = (cx.stream()?, cx.rng(0), cx.random::<u8>(1 << 17));
    let (mut places, mut end) = (Vec::new(), 0);
    for len in (0..count).map(|_| rng.usize(..70)).chain([0, 4096, 5001]).collect::<Vec<_>>() {
        places.push((end, rng.usize(..source.len() - len), len));
        end += len + rng.usize(..3);
    }
    places.push((end, end % 16, 70_001));
    let mut expected = cx.random::<u8>(end + 70_010);
    let (from, mut to) = (stream.upload(&source)?, stream.upload(&expected)?);
    rng.shuffle(&mut places);
    let ranges: Vec<_> = places.iter().map(|&(to, from, len)| CopyRange::new(to, from, len)).collect();
    stream.copy_ranges(&mut to, &from, &ranges)?;
    stream.copy_ranges(&mut to, &from, &[])?;
    for (to, from, len) in places {
        expected[to..to + len].copy_from_slice(&source[from..from + len]);
    }
    expect_same(&stream.download(&to)?, &expected)
}

fn a_graph_keeps_a_batch_s_buffers_and_table(cx: &Context) -> Verdict {
    let (stream, values) = (cx.stream()?, cx.random::<u32>(1000));
    let parts = values.chunks(96).map(|part| stream.upload(part)).collect::<Result<Vec<_>>>()?;
    let mut joined = stream.zeros::<u32>(values.len())?;
    let graph = stream.capture(|stream| {
        stream.copy_many(joined.view_mut().chunks(96).zip(parts.iter().map(AsView::view)))
    })?;
    drop(parts);
    let _churn = (0..20).map(|_| stream.upload(&[7u32; 96])).collect::<Result<Vec<_>>>()?;
    stream.replay(&graph)?;
    expect_same(&stream.download(&joined)?, &values)
}

fn a_bad_copy_refuses_its_whole_batch(cx: &Context) -> Verdict {
    let (stream, before) = (cx.stream()?, cx.random::<u32>(100));
    let (from, mut to) = (stream.zeros::<u32>(50)?, stream.upload(&before)?);
    let refusals = [
        (CopyRange::new(19, 0, 5), "overlap at element 19"),
        (CopyRange::new(6, 0, 5), "overlap at element 10"),
        (CopyRange::new(96, 0, 5), "copy 1 is out of range"),
        (CopyRange::new(30, 46, 5), "the source has 50"),
        (CopyRange::new(usize::MAX, 0, 2), "out of range"),
    ];
    for (bad, cause) in refusals {
        let refused = stream.copy_ranges(&mut to, &from, &[CopyRange::new(10, 0, 10), bad]);
        refused.fails_with(ErrorKind::InvalidArgument)?.mentions(&[cause])?;
    }
    let refused = stream.copy_many(to.view_mut().chunks(30).zip(from.view().chunks(30)));
    refused.fails_with(ErrorKind::InvalidArgument)?.mentions(&["copy 1", "30", "20"])?;
    expect_same(&stream.download(&to)?, &before)
}
