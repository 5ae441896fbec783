//! Shapes, arguments and residency.

use super::probes::{PROBES, Step};
use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(1, every_thread_of_three_axes_runs_once),
        on_device!(1, a_grid_larger_than_the_device_runs_whole),
        on_device!(1, the_largest_block_runs),
        on_device!(1, an_empty_grid_does_nothing),
        on_device!(1, a_warp_has_the_described_width),
        on_device!(2, arguments_of_mixed_sizes_arrive),
        on_device!(2, four_kib_of_arguments_arrive),
        on_device!(2, arguments_are_copied_at_launch),
        on_device!(2, views_and_pinned_buffers_are_pointers),
        on_device!(3, each_block_has_its_dynamic_shared_memory),
        on_device!(3, all_described_shared_memory_can_be_used),
        on_device!(4, a_wrong_shape_is_refused),
        on_device!(4, wrong_arguments_are_refused),
        on_device!(5, a_full_cooperative_grid_is_resident),
        on_device!(5, a_cooperative_grid_that_cannot_fit_is_refused),
        on_device!(10, early_starts_keep_the_order_of_the_stream),
    ]
}

fn early_starts_keep_the_order_of_the_stream(cx: &Context) -> Verdict {
    let (stream, kernel) = (cx.stream()?, PROBES.kernel(cx.device(), "early_step")?);
    let (mut value, addends) = (stream.alloc::<u32>(1)?, 1..9u32);
    let mut queue = |stream: &Stream| {
        stream.fill(&mut value, 5)?;
        // SAFETY: the kernel takes these types, awaits the one before it, and touches one element.
        addends.clone().try_for_each(|addend| unsafe {
            stream.launch(&kernel, Launch::new(1, 1).early_start(), &[&value, &addend])
        })?;
        stream.upload(&[0]).and_then(|mut copy| stream.copy(&mut copy, &value).map(|()| copy))
    };
    let (eager, mut replayed) = (queue(&stream)?, None);
    let graph = stream.capture(|stream| queue(stream).map(|copy| replayed = Some(copy)))?;
    stream.replay(&graph)?;
    let expected = Step::model(&[5], addends);
    [Some(eager), replayed]
        .iter()
        .flatten()
        .try_for_each(|copy| expect_same(&stream.download(copy)?, &expected))
}

fn every_thread_of_three_axes_runs_once(cx: &Context) -> Verdict {
    let (stream, kernel) = (cx.stream()?, PROBES.kernel(cx.device(), "positions")?);
    let (grid, block) = ([3, 2, 4], [5, 3, 2]);
    let pack = |[x, y, z]: [u32; 3]| x | y << 10 | z << 20;
    let all = |[x, y, z]: [u32; 3]| (0..x * y * z).map(move |i| pack([i % x, i / x % y, i / (x * y)]));
    let expected: Vec<_> = all(grid)
        .flat_map(|at| all(block).flat_map(move |thread| [thread, at, pack(block), pack(grid)]))
        .collect();
    let out = stream.zeros::<u32>(expected.len())?;
    // SAFETY: there are four elements for each thread.
    unsafe { stream.launch(&kernel, Launch::new_3d(grid, block), &[&out]) }?;
    expect_same(&stream.download(&out)?, &expected)
}

fn count_blocks(cx: &Context, launches: &[Launch]) -> Verdict<u64> {
    let (stream, kernel) = (cx.stream()?, PROBES.kernel(cx.device(), "count_blocks")?);
    let count = stream.zeros::<u64>(1)?;
    for &launch in launches {
        // SAFETY: the kernel adds to one word.
        unsafe { stream.launch(&kernel, launch, &[&count]) }?;
    }
    Ok(stream.download(&count)?[0])
}

fn a_grid_larger_than_the_device_runs_whole(cx: &Context) -> Verdict {
    let blocks = 70_000.min(cx.device().info().max_grid[0]);
    expect_same(&[count_blocks(cx, &[Launch::new(blocks, 1)])?], &[blocks.into()])
}

fn the_largest_block_runs(cx: &Context) -> Verdict {
    expect_same(&[count_blocks(cx, &[Launch::new(2, cx.device().info().max_threads_per_block)])?], &[2])
}

fn an_empty_grid_does_nothing(cx: &Context) -> Verdict {
    expect_same(&[count_blocks(cx, &[Launch::new(0, 32), Launch::new_3d([4, 0, 1], [32, 1, 1])])?], &[0])
}

fn a_warp_has_the_described_width(cx: &Context) -> Verdict {
    let (stream, kernel) = (cx.stream()?, PROBES.kernel(cx.device(), "lanes")?);
    let votes = stream.zeros::<u64>(1)?;
    // SAFETY: the kernel writes one word.
    unsafe { stream.launch(&kernel, Launch::new(1, 64), &[&votes]) }?;
    expect_same(&[stream.download(&votes)?[0].count_ones()], &[cx.device().info().warp_size])
}

fn arguments_of_mixed_sizes_arrive(cx: &Context) -> Verdict {
    let (stream, kernel) = (cx.stream()?, PROBES.kernel(cx.device(), "echo")?);
    let out = stream.zeros::<u64>(7)?;
    let (a, b, c, d, e, f, g) =
        (0x81u8, 0x8877_6655_4433_2211u64, 0x9abcu16, -1.5f32, 0xfeu8, 0.1f64, 0xdead_beefu32);
    // SAFETY: these are the kernel's types, and it writes seven words.
    unsafe { stream.launch(&kernel, Launch::new(1, 1), &[&a, &b, &c, &d, &e, &f, &out, &g]) }?;
    expect_same(
        &stream.download(&out)?,
        &[a.into(), b, c.into(), d.to_bits().into(), e.into(), f.to_bits(), g.into()],
    )
}

fn four_kib_of_arguments_arrive(cx: &Context) -> Verdict {
    let (stream, kernel) = (cx.stream()?, PROBES.kernel(cx.device(), "echo_table")?);
    let (table, out) = (cx.random::<[u32; 1022]>(1)[0], stream.zeros::<u32>(1022)?);
    // SAFETY: these are the kernel's types, and it writes one element for each of the table's.
    unsafe { stream.launch(&kernel, Launch::new(1, 64), &[&out, &ByValue(table)]) }?;
    expect_same(&stream.download(&out)?, &table)
}

fn arguments_are_copied_at_launch(cx: &Context) -> Verdict {
    let (stream, step, start) = (cx.stream()?, Step::load(cx.device())?, cx.random(40));
    let mut values = stream.upload(&start)?;
    let hold = Hold::new(&stream)?;
    (0..20).try_for_each(|addend| step.queue(&stream, &mut values, addend))?;
    hold.release();
    expect_same(&stream.download(&values)?, &Step::model(&start, 0..20))
}

fn views_and_pinned_buffers_are_pointers(cx: &Context) -> Verdict {
    let (stream, step, start) = (cx.stream()?, Step::load(cx.device())?, cx.random(100));
    let expected = [&start[..7], &Step::model(&start[7..60], [5]), &start[60..]].concat();
    let (mut on_device, mut pinned) = (stream.upload(&start)?, cx.device().pinned_from(&start)?);
    step.queue(&stream, &mut on_device.slice_mut(7..60)?, 5)?;
    step.queue(&stream, &mut pinned.slice_mut(7..60)?, 5)?;
    expect_same(&stream.download(&on_device)?, &expected)?;
    expect_same(pinned.as_slice()?, &expected)
}

fn reverse_in_blocks(cx: &Context, blocks: u32, count: usize) -> Verdict {
    let (stream, kernel) = (cx.stream()?, PROBES.kernel(cx.device(), "reverse")?);
    let mut expected = cx.random::<u32>(blocks as usize * count);
    let values = stream.upload(&expected)?;
    let launch = Launch::new(blocks, 128).shared_memory(4 * count);
    // SAFETY: each block has `count` elements of the buffer and of shared memory.
    unsafe { stream.launch(&kernel, launch, &[&values, &(count as u32)]) }?;
    expected.chunks_mut(count).for_each(<[u32]>::reverse);
    expect_same(&stream.download(&values)?, &expected)
}

fn each_block_has_its_dynamic_shared_memory(cx: &Context) -> Verdict {
    reverse_in_blocks(cx, 5, 301)
}

fn all_described_shared_memory_can_be_used(cx: &Context) -> Verdict {
    reverse_in_blocks(cx, 1, cx.device().info().max_shared_memory_per_block / 4)
}

fn a_wrong_shape_is_refused(cx: &Context) -> Verdict {
    let (stream, info, module) = (cx.stream()?, cx.device().info(), PROBES.load(cx.device())?);
    let (kernel, bounded, out) =
        (module.kernel("count_blocks")?, module.kernel("lanes")?, stream.zeros::<u64>(1)?);
    let mut wrong = vec![
        (&kernel, Launch::new(1, 0)),
        (&kernel, Launch::new(1, info.max_threads_per_block + 1)),
        (&kernel, Launch::new_3d([1; 3], info.max_block)),
        (&kernel, Launch::new_3d([1; 3], [u32::MAX; 3])),
        (&kernel, Launch::new(1, 1).shared_memory(info.max_shared_memory_per_block + 1)),
        (&kernel, Launch::new(1, 1).shared_memory(usize::MAX)),
        (&bounded, Launch::new(1, 128)),
    ];
    wrong.extend(info.max_grid[1].checked_add(1).map(|y| (&kernel, Launch::new_3d([1, y, 1], [1; 3]))));
    for (kernel, launch) in wrong {
        // SAFETY: both kernels write one word, whatever their shape.
        let launched = unsafe { stream.launch(kernel, launch, &[&out]) };
        launched.fails_with(ErrorKind::InvalidArgument)?.mentions(&[kernel.name()])?;
    }
    expect_same(&stream.download(&out)?, &[0])
}

fn wrong_arguments_are_refused(cx: &Context) -> Verdict {
    let (stream, kernel) = (cx.stream()?, PROBES.kernel(cx.device(), "count_blocks")?);
    let out = stream.zeros::<u64>(1)?;
    // SAFETY: an empty grid runs nothing.
    let launch =
        |arguments: &[&dyn Argument]| unsafe { stream.launch(&kernel, Launch::new(0, 1), arguments) };
    launch(&[&out, &ByValue([0u8; 4096])]).fails_with(ErrorKind::InvalidArgument)?.mentions(&["4096"])?;
    if launch(&[]).is_ok() {
        return skip("the driver cannot tell a kernel's parameters");
    }
    for arguments in [&[][..], &[&out as &dyn Argument, &1u32], &[&1u32]] {
        launch(arguments).fails_with(ErrorKind::InvalidArgument)?.mentions(&["count_blocks"])?;
    }
    launch(&[&out]).map_err(Stop::from)
}

/// The kernel whose blocks wait for each other, and the largest grid of it that is said to be resident.
fn full_grid(cx: &Context) -> Verdict<(Kernel, Launch)> {
    let (kernel, info) = (PROBES.kernel(cx.device(), "meet")?, cx.device().info());
    let each = kernel.blocks_per_multiprocessor(256, 0)?;
    assert!(
        (1..=info.max_threads_per_multiprocessor / 256).contains(&each),
        "{each} blocks cannot be resident"
    );
    Ok((kernel, Launch::new(each * info.multiprocessors, 256).cooperative()))
}

fn a_full_cooperative_grid_is_resident(cx: &Context) -> Verdict {
    let (stream, (kernel, launch)) = (cx.stream()?, full_grid(cx)?);
    let counters = stream.zeros::<u64>(2)?;
    // SAFETY: the kernel uses two words, and its wait is bounded.
    unsafe { stream.launch(&kernel, launch, &[&counters]) }?;
    expect_same(&stream.download(&counters)?, &[launch.grid[0].into(); 2])
}

fn a_cooperative_grid_that_cannot_fit_is_refused(cx: &Context) -> Verdict {
    let (stream, (kernel, mut launch)) = (cx.stream()?, full_grid(cx)?);
    let counters = stream.zeros::<u64>(2)?;
    launch.grid[0] += 1;
    // SAFETY: the kernel uses two words, and its wait is bounded.
    unsafe { stream.launch(&kernel, launch, &[&counters]) }.fails_with(ErrorKind::LimitExceeded)?;
    expect_same(&stream.download(&counters)?, &[0; 2])
}
