//! Memory errors and leaks.

use symgpu_hal::{ErrorKind, Launch, Platform, Result};
use symgpu_mock::{Cause, Checks, Finding, MemoryError, MemoryErrorKind, Mock, Topology};

use crate::support::*;

fn memory_error(
    mock: Mock,
    program: impl Fn(&Platform) -> Result<()> + Send + Sync + 'static,
) -> MemoryError {
    match finding(mock, program) {
        Finding::Memory(error) => error,
        other => panic!("not a memory error: {other}"),
    }
}

fn store_at(offset: u64) -> impl Fn(&Platform) -> Result<()> {
    move |platform| {
        let stream = first_stream(platform)?;
        launch(&stream, "store_at", &[&stream.zeros::<u8>(100)?.labelled("target"), &offset])?;
        stream.synchronize()
    }
}

#[test]
fn an_access_just_past_a_buffer_is_caught() -> Result<()> {
    Mock::new().run_platform(store_at(96))?;
    let error = memory_error(Mock::new(), store_at(100));
    assert_eq!((error.kind, error.buffer.as_deref()), (MemoryErrorKind::OutOfBounds, Some("target")));
    assert_mentions(
        Finding::Memory(error),
        &["bytes 100..104", "has 100 bytes", "store_at", "PTX line", "memory.rs"],
    );
    Ok(())
}

#[test]
fn wild_and_misaligned_accesses_are_caught() {
    for offset in [1 << 40, 4u64.wrapping_neg()] {
        assert_eq!(memory_error(Mock::new(), store_at(offset)).kind, MemoryErrorKind::OutOfBounds);
    }
    assert_eq!(memory_error(Mock::new(), store_at(2)).kind, MemoryErrorKind::Misaligned);
}

#[test]
fn without_checks_only_a_wild_access_has_an_effect() -> Result<()> {
    let mock = Mock::new().checks(Checks::none());
    mock.run_platform(store_at(100))?;
    assert_eq!(mock.run_platform(store_at(1 << 40)).unwrap_err().kind(), ErrorKind::DeviceLost);
    Ok(())
}

fn use_and_drop(drop_first: bool) -> impl Fn(&Platform) -> Result<()> {
    move |platform| {
        let stream = first_stream(platform)?;
        let mut buffer = Some(stream.zeros::<u32>(4)?.labelled("gone"));
        let address = buffer.as_ref().unwrap().slice(..)?.address();
        if drop_first {
            buffer = None;
        }
        launch(&stream, "add_one", &[&address])?;
        drop(buffer);
        stream.synchronize()
    }
}

#[test]
fn only_work_queued_before_a_drop_may_use_the_buffer() -> Result<()> {
    Mock::new().explore_platform(8, use_and_drop(false))?;
    let error = memory_error(Mock::new(), use_and_drop(true));
    assert_eq!((error.kind, error.buffer.as_deref()), (MemoryErrorKind::UseAfterFree, Some("gone")));
    Ok(())
}

#[test]
fn freed_memory_is_remembered() {
    let error = memory_error(Mock::new(), |platform| {
        let (stream, address) = (first_stream(platform)?, platform.backend().allocate(0, 256)?);
        // SAFETY: no work uses it yet.
        unsafe { platform.backend().free(0, address) }?;
        launch(&stream, "add_one", &[&address])?;
        stream.synchronize()
    });
    assert_eq!(error.kind, MemoryErrorKind::UseAfterFree);
}

#[test]
fn a_kernel_cannot_reach_another_devices_buffer() {
    let error = memory_error(Mock::new().devices(2), |platform| {
        let (stream, other) = (first_stream(platform)?, platform.device(1)?.alloc::<u64>(1)?);
        launch(&stream, "set", &[&other.slice(..)?.address(), &1u64])?;
        stream.synchronize()
    });
    assert_eq!(error.kind, MemoryErrorKind::Unreachable);
}

fn read_fresh(platform: &Platform) -> Result<Vec<u32>> {
    let stream = first_stream(platform)?;
    drop(stream.zeros::<u32>(4)?);
    let fresh = stream.alloc::<u32>(4)?.labelled("fresh");
    launch_grid(&stream, "add_one", Launch::new(1, 4), &[&fresh])?;
    stream.download(&fresh)
}

#[test]
fn fresh_memory_is_neither_written_nor_zero() -> Result<()> {
    let found = finding(Mock::new(), |platform| read_fresh(platform).map(drop));
    assert!(matches!(found, Finding::Race(read) if read.cause == Cause::Unwritten && read.buffer == "fresh"));
    assert_eq!(
        Mock::new().checks(Checks::all().unwritten(false)).run_platform(read_fresh)?,
        [0x7f7f_7f80; 4]
    );
    Ok(())
}

#[test]
fn a_trap_is_a_finding() {
    let found = finding(Mock::new(), |platform| {
        let stream = first_stream(platform)?;
        launch(&stream, "trap", &[]).and_then(|()| stream.synchronize())
    });
    assert!(matches!(found, Finding::KernelFault(fault) if fault.culprit.operation == "trap"));
}

#[test]
fn leaks_are_named() -> Result<()> {
    let leak = |platform: &Platform| {
        std::mem::forget(first_stream(platform)?.zeros::<u32>(5)?.labelled("kept"));
        Ok(())
    };
    assert!(
        matches!(finding(Mock::new(), leak), Finding::Leak(leaks) if leaks.contains(&"`kept`, 20 bytes".into()))
    );
    Mock::new().checks(Checks::all().leaks(false)).run_platform(leak)
}

#[test]
fn gigabytes_cost_nothing_until_touched() -> Result<()> {
    let resident_pages = || {
        std::fs::read_to_string("/proc/self/statm")
            .unwrap()
            .split(' ')
            .nth(1)
            .unwrap()
            .parse::<usize>()
            .unwrap()
    };
    Mock::new().run_platform(move |platform| {
        let (stream, len) = (first_stream(platform)?, (1 << 32) + 17);
        let (mut source, mut target) = (stream.alloc::<u8>(len)?, stream.alloc::<u8>(len)?);
        stream.fill(&mut source, 3)?;
        stream.write(&mut source.slice_mut(len - 2..)?, &[4, 5])?;
        stream.copy(&mut target, &source)?;
        assert_eq!(stream.download(&target.slice(len - 3..)?)?, [3, 4, 5]);
        assert!(resident_pages() * 4096 < 1 << 30);
        Ok(())
    })
}

#[test]
fn a_race_names_its_source_lines() {
    const PTX: &str = ".version 7.0 .target sm_70 .address_size 64 .entry clash(.param .u64 to) {
        .reg .u64 %to; .reg .u32 %me; ld.param.u64 %to, [to]; mov.u32 %me, %tid.x;
        .loc 1 12 3
        st.u32 [%to], %me; ret;
    }
    .file 1 \"clash.cu\"";
    let outcome = Mock::new().run(|team| {
        let (stream, kernel) = (team.device().stream()?, team.device().load_ptx(PTX)?.kernel("clash")?);
        // SAFETY: the kernel writes one word.
        unsafe { stream.launch(&kernel, symgpu_hal::Launch::new(1, 2), &[&stream.alloc::<u32>(1)?]) }?;
        stream.synchronize()
    });
    assert_mentions(outcome.unwrap_err(), &["race on", "PTX line 4 (clash.cu:12)"]);
}

/// A bare address hides the peer's memory from the check at launch.
#[test]
fn an_atomic_across_pcie_is_caught() -> Result<()> {
    let add_to_rank_zero = |team: symgpu_team::Team| {
        let (stream, word) = (team.device().stream()?, team.zeros::<u64>(1)?);
        launch(&stream, "count", &[&team.peer_address(word.slice(..)?, 0)?, &1_u32])?;
        stream.synchronize()?;
        team.host_barrier()
    };
    Mock::new().ranks(2).run(add_to_rank_zero)?;
    for topology in [Topology::Pcie, Topology::PcieWithoutPeerAccess] {
        let report = Mock::new().ranks(2).topology(topology).find(1, add_to_rank_zero)?.expect("it is found");
        let Finding::Memory(error) = &report.findings[0] else { panic!("{report}") };
        assert_eq!(error.kind, MemoryErrorKind::NonNativeAtomic);
    }
    Ok(())
}
