//! Closures in place of kernels.

use std::sync::Mutex;

use symgpu_hal::raw::WordOp;
use symgpu_hal::{ErrorKind, Launch, Platform, Result, Source};
use symgpu_mock::{Cause, Finding, KernelCall, MemoryErrorKind, Mock};

use crate::support::*;

fn double(call: &mut KernelCall<'_>) -> Result<()> {
    let (address, count) = (call.argument(0)?, call.launch().block[0] as usize);
    let doubled: Vec<u32> = call.read::<u32>(address, count)?.iter().map(|value| 2 * value).collect();
    call.write(address, &doubled)
}

fn on_three(threads: u32) -> impl Fn(&Platform) -> Result<()> {
    move |platform| {
        let stream = first_stream(platform)?;
        let values = stream.upload(&[1u32, 2, 3])?;
        launch_grid(&stream, "add_one", Launch::new(1, threads), &[&values])?;
        assert_eq!(stream.download(&values)?, [2, 4, 6]);
        Ok(())
    }
}

#[test]
fn a_stand_in_replaces_the_kernel_and_is_checked() -> Result<()> {
    let mock = Mock::new().stand_in("add_one", double);
    mock.explore_platform(4, on_three(3))?;
    assert!(
        matches!(finding(mock, on_three(4)), Finding::Memory(error) if error.kind == MemoryErrorKind::OutOfBounds)
    );
    Ok(())
}

#[test]
fn a_stand_in_needs_no_ptx_and_replays_in_a_graph() -> Result<()> {
    Mock::new().stand_in("double", double).run_platform(|platform| {
        let stream = first_stream(platform)?;
        let module = stream.device().compile(&Source::new("double.cu", "__global__ void double();"))?;
        assert_eq!(module.kernel("other").unwrap_err().kind(), ErrorKind::InvalidKernel);
        let (kernel, values) = (module.kernel("double")?, stream.upload(&[1u32])?);
        // SAFETY: the stand-in takes one buffer.
        let graph =
            stream.capture(|stream| unsafe { stream.launch(&kernel, Launch::new(1, 1), &[&values]) })?;
        (0..3).try_for_each(|_| stream.replay(&graph))?;
        assert_eq!(stream.download(&values)?, [8]);
        Ok(())
    })
}

#[test]
fn a_stand_ins_signal_orders_its_writes() -> Result<()> {
    let mock = Mock::new().stand_in("take_ticket", |call| {
        call.write(call.argument(1)?, &[5u32])?;
        call.signal(call.argument(0)?, 1)
    });
    let program = |waits: bool| {
        move |platform: &Platform| {
            let (sender, receiver) = (first_stream(platform)?, first_stream(platform)?);
            let (flag, data) = (sender.zeros::<u64>(1)?, sender.zeros::<u32>(1)?);
            sender.synchronize()?;
            launch(&sender, "take_ticket", &[&flag, &data])?;
            word_op(&receiver, WordOp::WaitAtLeast(flag.slice(..)?.address(), waits.into()))?;
            receiver.download(&data).map(|data| assert!(!waits || data == [5]))
        }
    };
    mock.explore_platform(8, program(true))?;
    assert!(matches!(finding(mock, program(false)), Finding::Race(race) if race.cause != Cause::Unwritten));
    Ok(())
}

#[test]
fn a_stand_in_that_fails_is_a_finding() {
    let found =
        finding(Mock::new().stand_in("add_one", |call| call.argument::<u32>(0).map(drop)), on_three(3));
    assert_mentions(found, &["argument 0 has 8 bytes, not 4"]);
    assert_mentions(
        finding(Mock::new().stand_in("add_one", |_| panic!("oh no")), on_three(3)),
        &["add_one", "oh no"],
    );
}

#[test]
fn a_stand_in_that_calls_the_library_does_not_hang() {
    static PLATFORM: Mutex<Option<Platform>> = Mutex::new(None);
    let mock =
        Mock::new().stand_in("add_one", |_| PLATFORM.lock().unwrap().as_ref().unwrap().device(0).map(drop));
    let found = finding(mock, |platform| {
        *PLATFORM.lock().unwrap() = Some(platform.clone());
        on_three(3)(platform)
    });
    assert_mentions(found, &["a stand-in must not call symgpu"]);
}

#[test]
fn a_bool_is_passed_as_one_byte() -> Result<()> {
    let mock = Mock::new().stand_in("flags", |call| {
        let (to, flags) = (call.argument(0)?, [call.argument::<u8>(1)?, call.argument(2)?]);
        call.write(to, &flags)
    });
    let seen = mock.run(|team| {
        let stream = team.device().stream()?;
        let (kernel, flags) = (team.device().load_ptx("// None.")?.kernel("flags")?, stream.alloc::<u8>(2)?);
        // SAFETY: the stand-in writes two bytes.
        unsafe { stream.launch(&kernel, symgpu_hal::Launch::new(1, 1), &[&flags, &true, &false]) }?;
        stream.download(&flags)
    })?;
    assert_eq!(seen, [[1, 0]]);
    Ok(())
}
