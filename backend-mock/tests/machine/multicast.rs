//! Hardware multicast, through the raw traits.

use std::collections::HashSet;

use symgpu_hal::raw::{Address, RawMulticast, RawSegment, Sharing};
use symgpu_hal::{ErrorKind, Platform, Result};
use symgpu_mock::{Checks, Finding, MemoryErrorKind, Mock};

use crate::support::*;

pub const BYTES: usize = 2 << 20;

/// One device's part of a group.
pub struct Member {
    segment: RawSegment,
    pub own: Address,
    pub all: Address,
}

impl Member {
    pub fn bind(platform: &Platform, group: RawMulticast, device: usize, sharing: Sharing) -> Result<Self> {
        let backend = platform.backend();
        let segment = backend.create_segment(device, BYTES, sharing)?;
        // SAFETY: the handles are live, and the mock refuses a wrong order.
        unsafe {
            backend.bind_multicast(group, segment, BYTES)?;
            Ok(Self {
                segment,
                own: backend.map_segment(segment, BYTES, device)?,
                all: backend.map_multicast(group, BYTES, device)?,
            })
        }
    }

    fn release(self, platform: &Platform, group: RawMulticast) -> Result<()> {
        let (backend, device) = (platform.backend(), self.segment.device);
        // SAFETY: the work is done, and each step undoes one of `bind`.
        unsafe {
            backend.unmap_multicast(group, BYTES, device, self.all)?;
            backend.unbind_multicast(group, self.segment, BYTES)?;
            backend.unmap_segment(self.segment, BYTES, device, self.own)?;
            backend.release_segment(self.segment)
        }
    }
}

fn with_group<T>(platform: &Platform, body: impl FnOnce(&[Member]) -> Result<T>) -> Result<T> {
    let (backend, devices) = (platform.backend(), platform.device_count());
    let group = backend.create_multicast(0, devices, BYTES, Sharing::Process)?;
    // SAFETY: the group is live.
    (0..devices).try_for_each(|device| unsafe { backend.add_multicast_device(group, device) })?;
    let members = (0..devices)
        .map(|device| Member::bind(platform, group, device, Sharing::Process))
        .collect::<Result<Vec<_>>>()?;
    let result = body(&members)?;
    members.into_iter().try_for_each(|member| member.release(platform, group))?;
    // SAFETY: its mappings and bindings are gone.
    unsafe { backend.release_multicast(group) }.map(|()| result)
}

pub fn load_sum(platform: &Platform, device: usize, address: Address) -> Result<f32> {
    let stream = platform.device(device)?.stream()?;
    let sum = stream.alloc::<f32>(1)?;
    launch(&stream, "load_sum", &[&address, &sum])?;
    Ok(stream.download(&sum)?[0])
}

pub fn store_own(platform: &Platform, device: usize, address: Address, value: f32) -> Result<()> {
    let stream = platform.device(device)?.stream()?;
    launch(&stream, "set", &[&address, &u64::from(value.to_bits())])?;
    stream.synchronize()
}

#[test]
fn stores_and_reductions_reach_every_member() -> Result<()> {
    Mock::new().devices(3).explore_platform(4, |platform| {
        with_group(platform, |members| {
            let stream = first_stream(platform)?;
            launch(&stream, "store_all", &[&members[0].all, &1f32])?;
            launch(&stream, "add_to_all", &[&members[0].all, &2f32])?;
            stream.synchronize()?;
            store_own(platform, 1, members[1].own, 100.0)?;
            assert_eq!(load_sum(platform, 2, members[2].all)?, 106.0);
            Ok(())
        })
    })
}

#[test]
fn the_order_of_summation_varies_by_seed() -> Result<()> {
    let sum = |seed| {
        Mock::new().devices(3).seed(seed).run_platform(|platform| {
            with_group(platform, |members| {
                (0..3).try_for_each(|device| {
                    store_own(platform, device, members[device].own, [1e30, 1.0, -1e30][device])
                })?;
                Ok(load_sum(platform, 0, members[0].all)? as u32)
            })
        })
    };
    assert_eq!((0..16).map(sum).collect::<Result<HashSet<_>>>()?, HashSet::from([0, 1]));
    Ok(())
}

#[test]
fn each_kind_of_address_takes_only_its_own_instructions() {
    let misuses: [fn(&Platform, &Member) -> Result<()>; 2] = [
        |platform, member| load_sum(platform, 0, member.own).map(drop),
        |platform, member| store_own(platform, 0, member.all, 1.0),
    ];
    for misuse in misuses {
        let found = finding(Mock::new().devices(2), move |platform| {
            with_group(platform, |members| misuse(platform, &members[0]))
        });
        assert!(matches!(found, Finding::Memory(error) if error.kind == MemoryErrorKind::Multicast));
    }
}

#[test]
fn the_order_of_set_up_is_enforced() -> Result<()> {
    Mock::new().devices(3).checks(Checks::none()).run_platform(|platform| {
        let (backend, refusal) = (platform.backend(), |result: Result<()>| result.unwrap_err().kind());
        assert!(backend.create_multicast(0, 2, BYTES + 4096, Sharing::Process).is_err());
        let group = backend.create_multicast(0, 2, BYTES, Sharing::Process)?;
        let bind = |device| Member::bind(platform, group, device, Sharing::Process);
        // SAFETY: the group is live, and the mock refuses a wrong order.
        unsafe {
            backend.add_multicast_device(group, 0)?;
            assert_eq!(refusal(backend.add_multicast_device(group, 0)), ErrorKind::InvalidArgument);
            assert_eq!(refusal(bind(0).map(drop)), ErrorKind::InvalidState);
            assert_eq!(refusal(backend.map_multicast(group, BYTES, 0).map(drop)), ErrorKind::InvalidState);
            backend.add_multicast_device(group, 1)?;
            assert_eq!(refusal(backend.add_multicast_device(group, 2)), ErrorKind::InvalidArgument);
            assert_eq!(refusal(backend.export_multicast(group).map(drop)), ErrorKind::InvalidArgument);
        }
        assert_eq!(refusal(bind(2).map(drop)), ErrorKind::InvalidArgument);
        let member = bind(0)?;
        assert_eq!(refusal(bind(0).map(drop)), ErrorKind::InvalidState);
        assert_mentions(load_sum(platform, 0, member.all).unwrap_err(), &["before every device has bound"]);
        Ok(())
    })
}

#[test]
fn multicast_can_be_taken_away() {
    let result =
        Mock::new().devices(2).multicast(false).run_platform(|platform| with_group(platform, |_| Ok(())));
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Unsupported);
}
