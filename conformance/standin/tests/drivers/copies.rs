//! Which of the driver's calls a copy takes, on each kind of machine.

use symgpu_hal::extend::HostWords;
use symgpu_hal::raw::{Direction, Priority, Sharing, WordOp};
use symgpu_hal::{ErrorKind, Link, LinkKind, Platform};
use symgpu_team::TeamOptions;

use crate::child::on_each;
use crate::rig::{self, CUDA_13, Driver, HIP_6_3};

fn calls(name: &str) -> u64 {
    let report = rig::report();
    assert_eq!(report.misuses, [""; 0]);
    report.calls.get(name).copied().unwrap_or(0)
}

#[test]
fn links_show_their_kind_peer_access_and_atomics_apart() {
    on_each(&[CUDA_13, HIP_6_3], &[("SYMGPU_TOPOLOGY", "mixed")], |driver| {
        let platform = Platform::new(driver.load().unwrap());
        let fast = if driver == CUDA_13 { LinkKind::NvLink } else { LinkKind::Xgmi };
        let pcie = |peer_access| Link::new(LinkKind::Pcie, peer_access, false);
        let links = [0, 1, 2, 4].map(|peer| platform.link(0, peer).unwrap());
        assert_eq!(links, [Link::SAME, Link::new(fast, true, true), pcie(true), pcie(false)]);
    });
}

/// Copies ordinary and symmetric memory from `peer` on a stream of device 0.
fn copy_from(driver: Driver, peer: usize) {
    let platform = Platform::new(driver.load().unwrap());
    let stream = platform.device(0).unwrap().stream().unwrap();
    let copied = TeamOptions::new().devices([peer]).threads(&platform, 1, |team| {
        let (own, mut symmetric) = (team.device().stream()?, team.alloc::<u32>(3)?);
        let (ordinary, mut here) = (own.upload(&[4u32, 5, 6])?, stream.alloc::<u32>(6)?);
        own.write(&mut symmetric, &[1, 2, 3])?;
        own.synchronize()?;
        stream.copy(&mut here.slice_mut(..3)?, &symmetric)?;
        stream.copy(&mut here.slice_mut(3..)?, &ordinary)?;
        stream.download(&here)
    });
    assert_eq!(copied.unwrap(), [[1, 2, 3, 4, 5, 6]]);
}

#[test]
fn a_copy_between_devices_uses_peer_access_where_there_is_any() {
    on_each(&[CUDA_13, HIP_6_3], &[("SYMGPU_TOPOLOGY", "mixed")], |driver| {
        let enable = if driver == CUDA_13 { "cuCtxEnablePeerAccess" } else { "hipDeviceEnablePeerAccess" };
        copy_from(driver, 4);
        assert_eq!(calls(enable), 0);
        copy_from(driver, 2);
        copy_from(driver, 2);
        assert_eq!(calls(enable), 1);
    });
}

#[test]
fn a_hip_copy_takes_an_engine_only_when_nothing_ahead_of_it_can_wait() {
    on_each(&[HIP_6_3], &[], |driver| {
        let platform = Platform::new(driver.load().unwrap());
        let (backend, flag) = (platform.backend(), HostWords::new(&platform.device(0).unwrap(), 1).unwrap());
        let (stream, memory) =
            (backend.create_stream(0, Priority::Normal).unwrap(), backend.allocate(0, 512).unwrap());
        // SAFETY: the memory is never freed, and the flag is set at the end.
        unsafe {
            let copy = || backend.copy(stream, memory, memory + 256, 256, Direction::DeviceToDevice).unwrap();
            copy();
            copy();
            assert_eq!(calls("hipMemcpyAsync"), 2);
            backend.word_ops(stream, &[WordOp::WaitEqual(flag.address(0), 1)]).unwrap();
            copy();
            assert_eq!((calls("hipMemcpyAsync"), calls("hipModuleLaunchKernel")), (2, 2));
        }
        flag.store(0, 1);
    });
}

#[test]
fn a_contained_error_loses_the_device() {
    on_each(&[CUDA_13], &[], |driver| {
        let backend = driver.load().unwrap();
        rig::fail("cuEventCreate", 1, 226);
        assert_eq!(backend.create_event(0, false).unwrap_err().kind(), ErrorKind::DeviceLost);
    });
}

#[test]
fn an_import_from_a_forbidden_gpu_says_so() {
    on_each(&[CUDA_13], &[("SYMGPU_STANDIN_ISOLATED", "1")], |driver| {
        let backend = driver.load().unwrap();
        let segment = backend.create_segment(0, 2 << 20, Sharing::Machine).unwrap();
        // SAFETY: the segment is live, and has this size.
        let error = unsafe { backend.import_segment(0, 2 << 20, &backend.export_segment(segment).unwrap()) };
        let error = error.unwrap_err();
        assert_eq!((error.kind(), error.vendor_code()), (ErrorKind::Unsupported, Some(101)));
        assert!(
            error.cause().contains("--gpus-per-task") && !error.cause().contains("invalid device"),
            "{error}"
        );
    });
}
