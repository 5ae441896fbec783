use std::sync::mpsc;
use std::time::Duration;

use symgpu_hal::extend::{Serial, Usage};
use symgpu_hal::{ErrorKind, Result};
use symgpu_mock::{Checks, Mock};
use symgpu_team::Team;

#[test]
fn native_work_keeps_its_memory_when_its_team_fails_meanwhile() -> Result<()> {
    let platform = Mock::new().devices(1).checks(Checks::none()).platform()?;
    let outcomes = Team::threads(&platform, 1, |team| {
        let (stream, mut pinned) = (team.device().stream()?, team.device().pinned::<u32>(100)?);
        let (release, released) = mpsc::channel::<()>();
        let queued = stream.with_native(&[&team, &pinned], |_| -> Result<()> {
            stream.synchronize()?;
            // It stands for the other library's work.
            stream.callback(move |_| _ = released.recv())?;
            team.abort("on purpose");
            Ok(())
        });
        let access = pinned.as_mut_slice().map(drop);
        drop(release);
        Ok([queued.map(drop), access].map(|outcome| outcome.map_err(|error| error.kind())))
    })?;
    assert_eq!(outcomes, [[Err(ErrorKind::Aborted), Err(ErrorKind::Busy)]]);
    Ok(())
}

#[test]
fn finished_pinned_memory_is_not_busy_while_another_thread_queues() -> Result<()> {
    let device = Mock::new().devices(1).checks(Checks::none()).platform()?.device(0)?;
    let (stream, follower, mut pinned) = (device.stream()?, device.stream()?, device.pinned::<u32>(100)?);
    stream.copy(&mut pinned, &stream.upload(&[7; 100])?)?;
    follower.wait(&stream.record()?)?;
    follower.synchronize()?;
    let (enter, entered) = mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            stream.submit("a slow call", &Usage::new(), |_, _| {
                let _ = enter.send(());
                std::thread::sleep(Duration::from_millis(10));
                Ok(())
            })
        });
        entered.recv().expect("the call should begin");
        assert_eq!(pinned.as_slice()?, [7; 100]);
        Ok(())
    })
}

#[test]
fn a_serial_passes_no_handle_to_another_backend() -> Result<()> {
    let open = || Mock::new().devices(1).platform()?.device(0)?.stream();
    let (ours, theirs, serial) = (open()?, open()?, Serial::new());
    ours.submit("first", Usage::new().serialize(&serial), |_, _| Ok(()))?;
    let error = theirs.submit("second", Usage::new().serialize(&serial), |_, _| Ok(())).unwrap_err();
    assert!(error.cause().contains("two backends"), "{error}");
    Ok(())
}
