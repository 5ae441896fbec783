//! Strided copies.

use std::fmt::Debug;

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::on_device(2, "random_boxes_of_bytes", random_boxes::<u8>),
        Case::on_device(2, "random_boxes_of_2_bytes", random_boxes::<u16>),
        Case::on_device(2, "random_boxes_of_4_bytes", random_boxes::<u32>),
        Case::on_device(2, "random_boxes_of_8_bytes", random_boxes::<u64>),
        Case::on_device(2, "random_boxes_of_6_bytes", random_boxes::<[u16; 3]>),
        Case::on_device(2, "random_boxes_of_16_bytes", random_boxes::<u128>),
        on_device!(2, transposes_cross_the_edges_of_tiles),
        on_device!(2, a_source_stride_of_zero_repeats),
        on_device!(2, a_permuted_copy_passes_4_gib).large(),
        on_device!(3, bad_strides_are_refused),
    ]
}

const ORDERS: [[usize; 3]; 6] = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];

/// Where one end's box lies in its buffer.
#[derive(Clone, Copy, Debug)]
struct End {
    start: usize,
    strides: [usize; 3],
}

impl End {
    fn padded(extents: [usize; 3], start: usize, step: usize, padding: [usize; 2]) -> Self {
        let row = extents[2] * step + padding[0];
        Self { start, strides: [extents[1] * row + padding[1], row, step] }
    }

    fn at(&self, position: [usize; 3]) -> usize {
        self.start + (0..3).map(|axis| position[axis] * self.strides[axis]).sum::<usize>()
    }
}

/// Copies between buffers of random elements, and checks all of the destination.
fn check<T: Pod + Debug>(
    cx: &Context,
    stream: &Stream,
    extents: [usize; 3],
    order: [usize; 3],
    ends: [End; 2],
) -> Verdict {
    let ([to, from], last) = (ends, extents.map(|extent| extent - 1));
    let source = cx.random::<T>(from.at(last) + 1);
    let mut expected = cx.random::<T>(to.at(order.map(|axis| last[axis])) + 3);
    let (input, mut output) = (stream.upload(&source)?, stream.upload(&expected)?);
    let copy = StridedCopy::new(extents).source_strides(from.strides).destination_strides(to.strides);
    stream.copy_strided(
        &mut output.slice_mut(to.start..)?,
        &input.slice(from.start..)?,
        copy.permute(order),
    )?;
    for index in 0..extents.iter().product() {
        let position = [index / extents[2] / extents[1], index / extents[2] % extents[1], index % extents[2]];
        expected[to.at(order.map(|axis| position[axis]))] = source[from.at(position)];
    }
    expect_same(&stream.download(&output)?, &expected)
        .map_err(|stop| stop.within(format!("{extents:?} {order:?} {ends:?}")))
}

fn random_boxes<T: Pod + Debug>(cx: &Context) -> Verdict {
    let (stream, mut rng) = (cx.stream()?, cx.rng(0));
    for order in ORDERS.repeat(cx.scale(2, 40)) {
        // Multiples of 4 reach the kernels that move several elements at once.
        let unit = if rng.bool() { 1 } else { 4 };
        let mut extents =
            [cx.scale(3, 20), cx.scale(12, 70), cx.scale(20, 150)].map(|most| rng.usize(1..=most));
        extents = extents.map(|extent| extent.next_multiple_of(unit));
        rng.shuffle(&mut extents);
        let ends = [order.map(|axis| extents[axis]), extents].map(|extents| {
            let [start, row, plane] = [(); 3].map(|()| rng.usize(..3) * unit);
            End::padded(extents, start, if rng.u8(..6) == 0 { 2 } else { 1 }, [row, plane])
        });
        check::<T>(cx, &stream, extents, order, ends)?;
    }
    Ok(())
}

fn transposes_cross_the_edges_of_tiles(cx: &Context) -> Verdict {
    let stream = cx.stream()?;
    for [rows, columns] in [[132, 12], [12, 132], [67, 65]] {
        let (extents, order) = ([2, rows, columns], [0, 2, 1]);
        let ends = [[2, columns, rows], extents].map(|extents| End::padded(extents, 0, 1, [0, 0]));
        check::<u8>(cx, &stream, extents, order, ends)?;
        check::<u16>(cx, &stream, extents, order, ends)?;
        check::<u32>(cx, &stream, extents, order, ends)?;
        check::<u64>(cx, &stream, extents, order, ends)?;
        check::<u128>(cx, &stream, extents, order, ends)?;
    }
    Ok(())
}

fn a_source_stride_of_zero_repeats(cx: &Context) -> Verdict {
    let stream = cx.stream()?;
    let (row, mut rows) = (cx.device().pinned_from(&[1u32, 2, 3])?, stream.alloc::<u32>(6)?);
    stream.copy_strided(&mut rows, &row, StridedCopy::new([2, 3]).source_strides([0, 1]))?;
    expect_same(&stream.download(&rows)?, &[1, 2, 3, 1, 2, 3])?;
    stream.copy_strided(&mut rows, &row, StridedCopy::new([2, 3]).source_strides([0, 1]).permute([1, 0]))?;
    stream.copy_strided(&mut rows, &row, StridedCopy::new([usize::MAX, 0]))?;
    expect_same(&stream.download(&rows)?, &[1, 1, 2, 2, 3, 3])
}

fn a_permuted_copy_passes_4_gib(cx: &Context) -> Verdict {
    if cx.is_simulated() {
        return skip("interpreting a kernel over 4 GiB takes hours");
    }
    const SIDE: usize = 65_539;
    let (stream, values) = (cx.stream()?, cx.random::<u8>(2 * SIDE));
    let (line, mut square, mut turned) =
        (stream.upload(&values)?, stream.alloc(SIDE * SIDE)?, stream.alloc(SIDE * SIDE)?);
    // Row r is the line from element r on, so the square is its own transpose.
    stream.copy_strided(&mut square, &line, StridedCopy::new([SIDE; 2]).source_strides([1, 1]))?;
    stream.copy_strided(&mut turned, &square, StridedCopy::new([SIDE; 2]).permute([1, 0]))?;
    for row in [0, (1 << 31) / SIDE, SIDE / 2 + 3, (1 << 32) / SIDE, SIDE - 1] {
        expect_same(
            &stream.download(&turned.slice(row * SIDE..(row + 1) * SIDE)?)?,
            &values[row..row + SIDE],
        )?;
    }
    Ok(())
}

fn bad_strides_are_refused(cx: &Context) -> Verdict {
    let (stream, before) = (cx.stream()?, cx.random::<u32>(24));
    let (from, mut to) = (stream.zeros::<u32>(24)?, stream.upload(&before)?);
    let copy = StridedCopy::new([2, 3, 4]);
    let refusals = [
        (copy.destination_strides([12, 3, 1]), "overlap"),
        (copy.destination_strides([0, 4, 1]), "overlap"),
        (copy.permute([2, 1, 0]).destination_strides([5, 2, 1]), "overlap"),
        (copy.destination_strides([13, 4, 1]), "destination is out of range"),
        (copy.source_strides([12, 4, 2]), "source is out of range"),
        (copy.source_strides([usize::MAX, usize::MAX, 2]), "out of range"),
        (StridedCopy::new([usize::MAX, usize::MAX, 2]), "out of range"),
        (copy.permute([0, 0, 1]), "permutation"),
        (copy.permute([0, 1, 3]), "permutation"),
    ];
    for (copy, cause) in refusals {
        stream
            .copy_strided(&mut to, &from, copy)
            .fails_with(ErrorKind::InvalidArgument)?
            .mentions(&[cause])?;
    }
    expect_same(&stream.download(&to)?, &before)
}
