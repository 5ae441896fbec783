//! Copies and fills.

use std::fmt::Debug;

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    let on_device = |stream: &Stream, values: &[u8]| stream.upload(values);
    let pinned = |stream: &Stream, values: &[u8]| stream.device().pinned_from(values);
    vec![
        Case::on_device(4, "device_to_device_copies_are_exact", move |cx| copies(cx, on_device, on_device)),
        Case::on_device(4, "host_to_device_copies_are_exact", move |cx| copies(cx, pinned, on_device)),
        Case::on_device(4, "device_to_host_copies_are_exact", move |cx| copies(cx, on_device, pinned)),
        Case::on_device(4, "host_to_host_copies_are_exact", move |cx| copies(cx, pinned, pinned)),
        on_device!(4, halves_of_one_buffer_copy_to_each_other),
        on_device!(5, slices_of_any_size_go_there_and_back),
        on_device!(5, a_written_slice_is_free_on_return),
        Case::on_device(6, "fills_of_one_byte_are_exact", |cx| fills(cx, 0xa7u8)),
        Case::on_device(6, "fills_of_two_bytes_are_exact", |cx| fills(cx, 0xa7b8u16)),
        Case::on_device(6, "fills_of_four_bytes_are_exact", |cx| fills(cx, 0xa7b8_c9d0u32)),
        Case::on_device(6, "fills_of_eight_bytes_are_exact", |cx| fills(cx, 0xa7b8_c9d0_1122_3344u64)),
        Case::on_device(6, "fills_of_an_odd_size_are_exact", |cx| fills(cx, [1u8, 2, 3])),
        on_device!(6, an_unaligned_fill_is_exact),
        on_device!(7, zero_lengths_succeed),
        on_device!(8, lengths_that_differ_are_refused),
        on_device!(8, ranges_out_of_bounds_are_refused),
    ]
}

/// Offsets and lengths on both sides of the widths that copy engines move.
const RANGES: [(usize, usize); 10] =
    [(0, 1), (1, 1), (3, 2), (1, 15), (16, 16), (5, 17), (0, 256), (7, 4095), (2, 4097), (9, 70_003)];
const ROOM: usize = 70_100;

fn copies<S: AsView<u8>, D: AsViewMut<u8>>(
    cx: &Context,
    source: impl Fn(&Stream, &[u8]) -> Result<S>,
    destination: impl Fn(&Stream, &[u8]) -> Result<D>,
) -> Verdict {
    let (stream, values) = (cx.stream()?, cx.random(ROOM));
    let from = source(&stream, &values)?;
    for (index, (start, len)) in RANGES.into_iter().enumerate() {
        let (mut expected, at) = (cx.random(len + 64), 16 + 3 * index);
        let mut to = destination(&stream, &expected)?;
        stream.copy(&mut to.view_mut().slice_mut(at..at + len)?, &from.view().slice(start..start + len)?)?;
        expected[at..at + len].copy_from_slice(&values[start..start + len]);
        expect_same(&stream.download(&to)?, &expected).map_err(|stop| stop.within(format!("{len} bytes")))?;
    }
    expect_same(&stream.download(&from)?, &values)
}

fn halves_of_one_buffer_copy_to_each_other(cx: &Context) -> Verdict {
    let (stream, values) = (cx.stream()?, cx.random::<u16>(202));
    let mut buffer = stream.upload(&values)?;
    let (front, mut back) = buffer.view_mut().split_at(101)?;
    stream.copy(&mut back, &front)?;
    expect_same(&stream.download(&buffer)?, &values[..101].repeat(2))
}

fn slices_of_any_size_go_there_and_back(cx: &Context) -> Verdict {
    let stream = cx.stream()?;
    for bytes in [1, 4097, (4 << 20) + 1, cx.scale(17 << 20, 100 << 20) + 3] {
        let values = cx.random::<u8>(bytes);
        expect_same(&stream.download(&stream.upload(&values)?)?, &values)?;
    }
    Ok(())
}

fn a_written_slice_is_free_on_return(cx: &Context) -> Verdict {
    let (stream, values) = (cx.stream()?, cx.random::<u32>(5000));
    let (mut buffer, mut lent) = (stream.alloc(values.len())?, values.clone());
    let hold = Hold::new(&stream)?;
    stream.write(&mut buffer, &lent)?;
    lent.fill(0);
    hold.release();
    stream.read(&mut lent, &buffer)?;
    expect_same(&lent, &values)
}

fn fills<T: Pod + Debug>(cx: &Context, value: T) -> Verdict {
    let stream = cx.stream()?;
    for (start, len) in RANGES {
        let mut expected = cx.random::<T>(start + len + 16);
        let (mut buffer, mut pinned) = (stream.upload(&expected)?, cx.device().pinned_from(&expected)?);
        stream.fill(&mut buffer.slice_mut(start..start + len)?, value)?;
        stream.fill(&mut pinned.slice_mut(start..start + len)?, value)?;
        expected[start..start + len].fill(value);
        expect_same(&stream.download(&buffer)?, &expected)?;
        expect_same(pinned.as_slice()?, &expected)?;
    }
    Ok(())
}

fn an_unaligned_fill_is_exact(cx: &Context) -> Verdict {
    let (stream, mut expected) = (cx.stream()?, cx.random::<u8>(64));
    let mut buffer = stream.upload(&expected)?;
    stream.fill(&mut buffer.slice_mut(1..41)?.cast()?, [1u8, 2, 3, 4])?;
    expected[1..41].copy_from_slice(&[1, 2, 3, 4].repeat(10));
    expect_same(&stream.download(&buffer)?, &expected)
}

fn zero_lengths_succeed(cx: &Context) -> Verdict {
    let stream = cx.stream()?;
    let (mut empty, mut pinned) = (stream.zeros::<u32>(0)?, cx.device().pinned::<u32>(0)?);
    let mut full = stream.upload(&[1u32; 4])?;
    stream.copy(&mut empty, &pinned)?;
    stream.copy(&mut pinned, &stream.upload(&[])?)?;
    stream.copy(&mut full.slice_mut(4..)?, &empty)?;
    stream.fill(&mut full.slice_mut(2..2)?, 9)?;
    stream.write(&mut empty, &[])?;
    assert!(stream.download(&empty)?.is_empty() && pinned.as_slice()?.is_empty());
    assert_eq!(stream.download(&stream.upload(&[(); 3])?)?.len(), 3);
    expect_same(&stream.download(&full)?, &[1; 4])
}

fn lengths_that_differ_are_refused(cx: &Context) -> Verdict {
    let stream = cx.stream()?;
    let (mut short, mut long, mut host) = (stream.upload(&[1u32; 17])?, stream.upload(&[2u32; 19])?, [3; 19]);
    let refusals = [
        (stream.copy(&mut short, &long), "Stream::copy"),
        (stream.copy(&mut long, &short), "Stream::copy"),
        (stream.write(&mut short, &host), "Stream::write"),
        (stream.read(&mut host, &short), "Stream::read"),
    ];
    for (refusal, operation) in refusals {
        refusal.fails_with(ErrorKind::InvalidArgument)?.mentions(&[operation, "17", "19"])?;
    }
    expect_same(&stream.download(&short)?, &[1; 17])?;
    expect_same(&stream.download(&long)?, &[2; 19])?;
    expect_same(&host, &[3; 19])
}

fn ranges_out_of_bounds_are_refused(cx: &Context) -> Verdict {
    let mut buffer = cx.device().alloc::<u32>(10)?;
    let refusals = [
        buffer.slice(..11).map(drop),
        buffer.slice(11..).map(drop),
        buffer.slice(std::ops::Range { start: 5, end: 4 }).map(drop),
        buffer.slice(..=usize::MAX).map(drop),
        buffer.slice(2..6)?.slice(..5).map(drop),
        buffer.slice_mut(usize::MAX / 4..usize::MAX / 4 + 2).map(drop),
        buffer.view_mut().split_at(11).map(drop),
    ];
    for refusal in refusals {
        refusal.fails_with(ErrorKind::InvalidArgument)?.mentions(&["out of bounds"])?;
    }
    buffer.slice(..3)?.cast::<u64>().fails_with(ErrorKind::InvalidArgument)?;
    buffer.slice(1..3)?.cast::<u64>().fails_with(ErrorKind::InvalidArgument).map(drop)
}
