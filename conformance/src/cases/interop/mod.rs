//! The cases of `docs/contract/interop.md`.

mod awaiting;
mod callbacks;
mod foreign;

use crate::author::*;

pub(super) fn cases() -> Vec<Case> {
    [
        foreign::cases(),
        callbacks::cases(),
        awaiting::cases(),
        vec![on_device!(9, lanes_are_shared_and_run_apart)],
    ]
    .concat()
}

fn lanes_are_shared_and_run_apart(cx: &Context) -> Verdict {
    let (device, again) = (cx.device(), cx.platform().device(cx.device().ordinal())?);
    let (lane, transfer) = (device.lane(0)?, device.transfer_stream()?);
    assert!(again.lane(0)? == lane && again.transfer_stream()? == transfer && lane != transfer);
    assert!((1..device.lane_count()).all(|index| device.lane(index).is_ok_and(|other| other != lane)));
    device.lane(device.lane_count()).fails_with(ErrorKind::LimitExceeded)?;
    let (_hold, values) = (Hold::new(&lane)?, cx.random::<u32>(100));
    expect_same(&transfer.download(&transfer.upload(&values)?)?, &values)
}
