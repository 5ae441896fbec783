//! The cases of `docs/contract/copy.md`.

mod batches;
mod strided;

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    [vec![on_device!(1, large_slices_arrive_whole)], strided::cases(), batches::cases()].concat()
}

fn large_slices_arrive_whole(cx: &Context) -> Verdict {
    let (stream, values) = (cx.stream()?, cx.random::<u8>(cx.scale(17 << 20, 100 << 20) + 12_345));
    let mut buffer = stream.zeros::<u8>(values.len() + 2)?;
    stream.write(&mut buffer.slice_mut(1..=values.len())?, &values)?;
    let got = stream.download(&buffer)?;
    expect_same(&got[1..=values.len()], &values)?;
    assert_eq!((got[0], got[values.len() + 1]), (0, 0));
    let staging = cx.device().pinned_usage().peak_in_use;
    assert!(staging <= 32 << 20, "the transfers held {staging} bytes of pinned memory");
    Ok(())
}
