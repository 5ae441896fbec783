//! Accesses that no buffer allows, and memory that nothing wrote or freed.

use symgpu_hal::Launch;
use symgpu_mock::{Cause, Finding, MemoryErrorKind, Mock};

use crate::{Expect, ONE_DEVICE, counting, exhibit, launch, load};

#[test]
fn a_grid_rounded_down_leaves_a_tail_unwritten() {
    let report = exhibit(Mock::new(), Expect::Race(Cause::Unwritten), |team, bug| {
        let kernels = load(team, ONE_DEVICE)?;
        let stream = team.device().stream()?;
        let values = stream.alloc::<u32>(100)?.labelled("values");
        let blocks = if bug { 100 / 32 } else { 100u32.div_ceil(32) };
        launch(&stream, &kernels, "iota", Launch::new(blocks, 32), &[&values, &100u32])?;
        stream.download(&values).map(drop)
    });
    let Finding::Race(read) = &report else { unreachable!() };
    assert_eq!((read.buffer.as_str(), read.bytes.clone()), ("values", 384..400));
}

#[test]
fn one_element_past_the_end() {
    exhibit(Mock::new(), Expect::Memory(MemoryErrorKind::OutOfBounds), |team, bug| {
        let kernels = load(team, ONE_DEVICE)?;
        let stream = team.device().stream()?;
        let values = stream.alloc::<u32>(100)?;
        launch(&stream, &kernels, "iota", Launch::new(4, 32), &[&values, &(100 + u32::from(bug))])?;
        stream.synchronize()
    });
}

#[test]
fn a_vector_load_from_a_misaligned_slice() {
    exhibit(Mock::new(), Expect::Memory(MemoryErrorKind::Misaligned), |team, bug| {
        let kernels = load(team, ONE_DEVICE)?;
        let stream = team.device().stream()?;
        let (to, from) = (stream.alloc::<u32>(4)?, stream.upload(&counting(8))?);
        let start = if bug { 2 } else { 4 };
        launch(&stream, &kernels, "copy_four", Launch::new(1, 1), &[&to, &from.slice(start..)?])?;
        stream.synchronize()
    });
}

#[test]
fn an_address_kept_after_its_buffer_was_dropped() {
    exhibit(Mock::new(), Expect::Memory(MemoryErrorKind::UseAfterFree), |team, bug| {
        let kernels = load(team, ONE_DEVICE)?;
        let stream = team.device().stream()?;
        let values = team.device().alloc::<u32>(32)?;
        let address = values.slice(..)?.address();
        let _kept = (!bug).then_some(values);
        launch(&stream, &kernels, "iota", Launch::new(1, 32), &[&address, &32u32])?;
        stream.synchronize()
    });
}

#[test]
fn a_forgotten_buffer() {
    exhibit(Mock::new(), Expect::Leak, |team, bug| {
        let values = team.device().alloc::<u32>(32)?.labelled("values");
        if bug {
            std::mem::forget(values);
        }
        Ok(())
    });
}
