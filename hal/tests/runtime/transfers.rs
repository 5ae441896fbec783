use std::sync::mpsc;
use std::time::Duration;

use symgpu_hal::{ErrorKind, Result, StreamOptions};
use symgpu_mock::{Checks, Mock};

/// Past the staging ring, and no multiple of anything.
const LEN: usize = (21 << 20) + 77;

fn pattern() -> Vec<u8> {
    let mut values: Vec<u8> = (0..=250).collect::<Vec<_>>().repeat(LEN / 251 + 1);
    values.truncate(LEN);
    values
}

#[test]
fn several_threads_stage_a_large_transfer() -> Result<()> {
    let stream = Mock::new().devices(1).checks(Checks::none()).platform()?.device(0)?.stream()?;
    let values = pattern();
    assert!(stream.download(&stream.upload(&values)?)? == values);
    Ok(())
}

#[test]
fn a_transfer_that_times_out_is_done_with_its_slice() -> Result<()> {
    let device = Mock::new().devices(1).checks(Checks::none()).platform()?.device(0)?;
    let stream = device.stream_with(StreamOptions::new().timeout(Duration::from_millis(20)))?;
    let (mut buffer, mut values) = (stream.zeros::<u8>(LEN)?, pattern());
    let (release, released) = mpsc::channel::<()>();
    stream.callback(move |_| _ = released.recv())?;
    assert_eq!(stream.write(&mut buffer, &values).unwrap_err().kind(), ErrorKind::Timeout);
    values.fill(255);
    assert_eq!(stream.read(&mut values, &buffer).unwrap_err().kind(), ErrorKind::Timeout);
    drop(release);
    stream.record()?.synchronize_within(Duration::from_secs(60))?;
    assert!(values == vec![255; LEN] && !device.stream()?.download(&buffer)?.contains(&255));
    Ok(())
}
