//! Growing, and forbidding it.

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    vec![
        on_device!(6, forbidden_growth_names_its_size_and_nests),
        on_device!(6, a_warm_step_runs_ahead_without_growing),
        on_device!(7, a_workspace_grows_and_then_stays_put),
        on_device!(7, graphs_share_a_frozen_workspace),
        on_device!(8, pinned_buffers_resize_and_grow),
        on_device!(8, a_refused_resize_changes_nothing),
    ]
}

fn forbidden_growth_names_its_size_and_nests(cx: &Context) -> Verdict {
    let device = cx.device();
    drop(device.alloc::<u32>(1000)?);
    let outer = NoGrowth::enter();
    drop(NoGrowth::enter());
    let _cached = device.alloc::<u32>(1000)?;
    device.alloc::<u32>(1000).fails_with(ErrorKind::GrowthForbidden)?.mentions(&["4000 bytes of device"])?;
    device.pinned::<u8>(777).fails_with(ErrorKind::GrowthForbidden)?.mentions(&["777 bytes of pinned"])?;
    assert_eq!(device.memory_usage().driver_allocations + device.pinned_usage().driver_allocations, 1);
    drop(outer);
    device.alloc::<u32>(1000)?;
    Ok(())
}

fn a_warm_step_runs_ahead_without_growing(cx: &Context) -> Verdict {
    let (stream, mut results) = (cx.stream()?, cx.device().alloc::<u32>(50 * 100)?);
    let values = cx.random::<u32>(results.len());
    let mut step = |at: usize| {
        let temporary = stream.upload(&values[at..at + 100])?;
        stream.copy(&mut results.slice_mut(at..at + 100)?, &temporary)
    };
    step(0)?;
    let scope = NoGrowth::enter();
    (100..values.len()).step_by(100).try_for_each(step)?;
    drop(scope);
    expect_same(&stream.download(&results)?, &values)
}

fn a_workspace_grows_and_then_stays_put(cx: &Context) -> Verdict {
    let workspace = cx.device().workspace();
    for (name, len) in [("scores", 10), ("scores", 5000), ("scores", 70), ("mask", 3)] {
        assert_eq!(workspace.buffer::<f32>(name, len)?.len(), len);
    }
    assert_eq!(Vec::from_iter(workspace.needs()), [("mask".into(), 12), ("scores".into(), 20_000)]);
    workspace.freeze();
    let (scores, mask) = (workspace.buffer::<f32>("scores", 5000)?, workspace.buffer::<u8>("mask", 12)?);
    assert!(!scores.view().overlaps(&mask.view()));
    let refused = workspace.buffer::<f32>("scores", 5001).fails_with(ErrorKind::GrowthForbidden)?;
    refused.mentions(&["scores", "20000", "20004"])?;
    workspace.buffer::<u8>("new", 1).fails_with(ErrorKind::GrowthForbidden)?.mentions(&["new"])?;
    assert_eq!(workspace.buffer::<u16>("scores", 1)?.view().address(), scores.view().address());
    Ok(())
}

fn graphs_share_a_frozen_workspace(cx: &Context) -> Verdict {
    let (stream, workspace, values) = (cx.stream()?, cx.device().workspace(), cx.random::<u32>(500));
    let (input, mut output) = (stream.upload(&values)?, stream.zeros::<u32>(500)?);
    workspace.buffer::<u32>("between", 500)?;
    workspace.freeze();
    let scope = NoGrowth::enter();
    let first = stream.capture(|stream| stream.copy(&mut workspace.buffer("between", 500)?, &input))?;
    let second = stream.capture(|stream| stream.copy(&mut output, &workspace.buffer("between", 500)?))?;
    drop((scope, workspace));
    stream.replay(&first)?;
    let _churn = stream.zeros::<u32>(500)?;
    stream.replay(&second)?;
    expect_same(&stream.download(&output)?, &values)
}

fn pinned_buffers_resize_and_grow(cx: &Context) -> Verdict {
    let (mut pinned, mut model, mut rng) = (cx.device().pinned::<u32>(0)?, Vec::new(), cx.rng(0));
    for _ in 0..300 {
        let (added, len) = (cx.random(rng.usize(..40)), model.len().saturating_sub(15) + rng.usize(..30));
        pinned.extend_from_slice(&added)?;
        model.extend_from_slice(&added);
        if rng.u8(..4) == 0 {
            pinned.resize(len)?;
            model.resize(len, 0);
        }
        expect_same(pinned.as_slice()?, &model)?;
    }
    assert!(cx.device().pinned_usage().driver_allocations < 20, "appending should move the buffer rarely");
    pinned.resize(1)?;
    pinned.resize(100)?;
    model[1..100].fill(0);
    expect_same(&cx.stream()?.download(&pinned)?, &model[..100])
}

fn a_refused_resize_changes_nothing(cx: &Context) -> Verdict {
    let (stream, values) = (cx.stream()?, cx.random::<u64>(100));
    let (mut pinned, mut copy) = (cx.device().pinned_from(&values)?, stream.alloc(100)?);
    pinned.resize(usize::MAX).fails_with(ErrorKind::InvalidArgument)?;
    pinned.resize(1 << 57).fails_with(ErrorKind::OutOfMemory)?;
    let hold = Hold::new(&stream)?;
    stream.copy(&mut copy, &pinned)?;
    pinned.resize(50)?;
    pinned.resize(60).fails_with(ErrorKind::Busy)?;
    pinned.extend_from_slice(&values).fails_with(ErrorKind::Busy)?;
    hold.release();
    expect_same(&stream.download(&copy)?, &values)?;
    expect_same(pinned.as_slice()?, &values[..50])
}
