use symgpu_hal::Result;
use symgpu_mock::{Finding, Mock};

#[test]
fn the_allocator_s_polling_hides_no_missing_wait() -> Result<()> {
    let report = Mock::new().devices(1).find_platform(1, |platform| {
        let device = platform.device(0)?;
        let (writer, reader) = (device.stream()?, device.stream()?);
        let written = writer.zeros::<u8>(100)?;
        drop(writer.zeros::<u8>(1 << 20)?);
        platform.sleep(std::time::Duration::from_secs(1));
        // This finds the writer done, but the program has not waited for it.
        let _reused = device.alloc::<u8>(1 << 20)?;
        assert_eq!(device.memory_usage().driver_allocations, 2);
        reader.download(&written).map(drop)
    })?;
    assert!(matches!(report.expect("no finding").findings[..], [Finding::Race(_)]));
    Ok(())
}
